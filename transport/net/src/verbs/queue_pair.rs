//! A reliable-connection queue pair that posts only RDMA writes.
#![allow(unsafe_code)]

use std::{
    io, mem,
    ptr::{self, NonNull},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use super::library::{
    ibv_access_flags, ibv_create_qp, ibv_destroy_qp, ibv_modify_qp, ibv_post_recv, ibv_post_send,
    ibv_qp, ibv_qp_attr, ibv_qp_attr_mask as Mask, ibv_qp_init_attr, ibv_qp_state, ibv_qp_type,
    ibv_recv_wr, ibv_send_flags, ibv_send_wr, ibv_sge, ibv_wr_opcode, rdma_t,
};
use serde::{Deserialize, Serialize};

use super::{
    Device, Registration, check_code, check_created,
    completions::{CompletionQueue, RECEIVE_DEPTH, SEND_DEPTH},
    handles::ProtectionDomain,
    path::PortAddress,
};
use wireup_types::{PathSettings, RemoteMemory};

/// Verbs cannot query the inline limit, so these are tried in turn. Intel and Broadcom allow 96.
const INLINE_SIZES: [u32; 5] = [256, 128, 96, 64, 0];
/// Seven attempts of about a second each, which outlast a pause storm or a switch's rerouting.
const DEFAULT_RETRY_TIME: Duration = Duration::from_secs(7);
/// Some devices treat 7 as unlimited.
const RETRY_COUNT: u8 = 6;
/// 0.64 ms. Credits guarantee a posted receive, so this timer never runs.
const MIN_RNR_TIMER: u8 = 12;
const HOP_LIMIT: u8 = 64;

/// The parameters that a peer needs to connect to a queue pair.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct QueuePairAddress {
    port: PortAddress,
    number: u32,
    /// Random, so that stale packets for an earlier queue pair with this number are rejected.
    initial_psn: u32,
}

/// One RDMA write.
pub(super) struct WriteRequest<'a> {
    pub id: u64,
    /// The bytes, and the registration that they lie in.
    pub source: Option<(&'a [u8], &'a Registration)>,
    pub target: RemoteMemory,
    /// Generates a completion at the peer, and consumes one of its receives.
    pub immediate: Option<u32>,
    pub signalled: bool,
}

pub(super) struct QueuePair {
    raw: NonNull<ibv_qp>,
    pub address: QueuePairAddress,
    max_inline: usize,
    _completions: Rc<CompletionQueue>,
    _domain: Rc<ProtectionDomain>,
}

impl QueuePair {
    /// Creates a queue pair in the INIT state, in which receives can be posted.
    pub fn new(device: &Device) -> io::Result<Self> {
        let completions = device.completions.reserve_queue()?;
        let mut random = [0; 4];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;

        let (raw, max_inline) = create_with_max_inline(|size| {
            // SAFETY: zero is valid for each field.
            let mut init: ibv_qp_init_attr = unsafe { mem::zeroed() };
            init.qp_type = ibv_qp_type::IBV_QPT_RC;
            (init.send_cq, init.recv_cq) = (completions.as_ptr(), completions.as_ptr());
            (init.cap.max_send_wr, init.cap.max_recv_wr) =
                (SEND_DEPTH.into(), RECEIVE_DEPTH as u32);
            (init.cap.max_send_sge, init.cap.max_recv_sge, init.cap.max_inline_data) = (1, 1, size);
            // SAFETY: the queue pair keeps the protection domain and the completion queue alive.
            let raw = unsafe { ibv_create_qp(device.domain.as_ptr(), &mut init) };
            // Some providers lower the size instead of rejecting it.
            Ok((check_created(raw, "create a queue pair")?, init.cap.max_inline_data as usize))
        })?;
        let queue_pair = Self {
            raw,
            address: QueuePairAddress {
                port: device.address.clone(),
                // SAFETY: it has just been created.
                number: unsafe { raw.as_ref() }.qp_num,
                initial_psn: u32::from_ne_bytes(random) >> 8,
            },
            max_inline,
            _completions: completions,
            _domain: device.domain.clone(),
        };
        let mask = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
        let operation = "bind a queue pair to its port";
        let init = Transition::new(ibv_qp_state::IBV_QPS_INIT, mask, operation, |attributes| {
            attributes.pkey_index = device.address.first_partition_index();
            attributes.port_num = device.selection.port.number;
            attributes.qp_access_flags = ibv_access_flags::IBV_ACCESS_REMOTE_WRITE.0;
        });
        // SAFETY: the queue pair is alive.
        unsafe { init.apply(raw) }?;
        Ok(queue_pair)
    }

    /// Returns the job that moves the queue pair to the RTR and then the RTS state, connected to
    /// `peer`, and the guard that keeps the queue pair alive meanwhile.
    pub fn prepare_connect(
        self: &Rc<Self>,
        device: &Device,
        peer: &QueuePairAddress,
        settings: &PathSettings,
    ) -> io::Result<(ConnectJob, PendingConnect)> {
        let (local, remote) = (&self.address.port, &peer.port);
        let path = local.resolve_path(remote).map_err(io::Error::other)?;
        // Reads and atomics are never used, so both of their limits stay at zero.
        let mut mask = Mask::IBV_QP_AV
            | Mask::IBV_QP_PATH_MTU
            | Mask::IBV_QP_DEST_QPN
            | Mask::IBV_QP_RQ_PSN
            | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
            | Mask::IBV_QP_MIN_RNR_TIMER;
        if path.partition_index != local.first_partition_index() {
            mask |= Mask::IBV_QP_PKEY_INDEX;
        }
        let operation = format!("find a path to GID {}", remote.gid.to_canonical());
        let rtr = Transition::new(ibv_qp_state::IBV_QPS_RTR, mask, &operation, |attributes| {
            (attributes.path_mtu, attributes.pkey_index) = (path.mtu_code, path.partition_index);
            (attributes.dest_qp_num, attributes.rq_psn) = (peer.number, peer.initial_psn);
            attributes.min_rnr_timer = MIN_RNR_TIMER;
            (attributes.ah_attr.port_num, attributes.ah_attr.dlid) =
                (device.selection.port.number, remote.lid);
            attributes.ah_attr.sl = settings.service_level.unwrap_or(0);
            // Without a global route header, a packet has no traffic class.
            if path.global || settings.traffic_class.is_some_and(|class| class != 0) {
                attributes.ah_attr.is_global = 1;
                attributes.ah_attr.grh.dgid.raw = remote.gid.octets();
                attributes.ah_attr.grh.sgid_index = device.selection.gid.index;
                attributes.ah_attr.grh.hop_limit = HOP_LIMIT;
                attributes.ah_attr.grh.traffic_class =
                    settings.traffic_class.unwrap_or(device.default_traffic_class);
            }
        });
        let mask = Mask::IBV_QP_SQ_PSN
            | Mask::IBV_QP_TIMEOUT
            | Mask::IBV_QP_RETRY_CNT
            | Mask::IBV_QP_RNR_RETRY
            | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
        let operation = "make a queue pair ready to send";
        let rts = Transition::new(ibv_qp_state::IBV_QPS_RTS, mask, operation, |attributes| {
            attributes.sq_psn = self.address.initial_psn;
            attributes.timeout = to_ack_timeout(settings.retry_time.unwrap_or(DEFAULT_RETRY_TIME));
            (attributes.retry_cnt, attributes.rnr_retry) = (RETRY_COUNT, RETRY_COUNT);
        });
        let token = Arc::new(());
        let job = ConnectJob { raw: self.raw, transitions: [rtr, rts], _token: token.clone() };
        Ok((job, PendingConnect { _queue_pair: self.clone(), token }))
    }

    /// Posts a receive with no buffer, for one write with immediate data.
    pub fn post_receive(&self, id: u64) -> io::Result<()> {
        let (next, sg_list) = (ptr::null_mut(), ptr::null_mut());
        let mut request = ibv_recv_wr { wr_id: id, next, sg_list, num_sge: 0 };
        // SAFETY: the queue pair is alive, and the request names no memory.
        let code = unsafe { ibv_post_recv(self.raw.as_ptr(), &mut request, &mut ptr::null_mut()) };
        check_code(code, "post a receive")
    }

    /// Posts a write, inline if it fits. If its source is deregistered before it completes, the
    /// queue pair fails.
    pub fn post_write(&self, write: WriteRequest) -> io::Result<()> {
        // SAFETY: zero is valid for each field.
        let mut request: ibv_send_wr = unsafe { mem::zeroed() };
        request.wr_id = write.id;
        request.wr.rdma = rdma_t { remote_addr: write.target.address, rkey: write.target.key };
        request.opcode = ibv_wr_opcode::IBV_WR_RDMA_WRITE;
        if let Some(immediate) = write.immediate {
            request.opcode = ibv_wr_opcode::IBV_WR_RDMA_WRITE_WITH_IMM;
            request.imm_data_invalidated_rkey_union.imm_data = immediate.to_be();
        }
        if write.signalled {
            request.send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.0;
        }
        // An entry of length zero would mean 2 GiB to some devices.
        let mut entry =
            write.source.filter(|(bytes, _)| !bytes.is_empty()).map(|(bytes, registration)| {
                ibv_sge {
                    addr: bytes.as_ptr() as u64,
                    length: bytes.len() as u32,
                    lkey: registration.local_key(),
                }
            });
        if let Some(entry) = &mut entry {
            if entry.length as usize <= self.max_inline {
                request.send_flags |= ibv_send_flags::IBV_SEND_INLINE.0;
            }
            (request.sg_list, request.num_sge) = (entry, 1);
        }
        // SAFETY: the queue pair is alive. Inline bytes are read during the call; others are read
        // through their key, which is valid only while they are pinned.
        let code = unsafe { ibv_post_send(self.raw.as_ptr(), &mut request, &mut ptr::null_mut()) };
        check_code(code, "post a write")
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: nothing else refers to it, and its asynchronous events are acknowledged.
        unsafe { ibv_destroy_qp(self.raw.as_ptr()) };
    }
}

/// One change of a queue pair's state.
#[derive(Clone)]
struct Transition {
    attributes: Arc<ibv_qp_attr>,
    mask: i32,
    operation: String,
}

impl Transition {
    fn new(
        state: ibv_qp_state::Type,
        mask: Mask,
        operation: &str,
        fill: impl FnOnce(&mut ibv_qp_attr),
    ) -> Self {
        // SAFETY: zero is valid for each field.
        let mut attributes: ibv_qp_attr = unsafe { mem::zeroed() };
        attributes.qp_state = state;
        fill(&mut attributes);
        Self {
            attributes: Arc::new(attributes),
            mask: (mask | Mask::IBV_QP_STATE).0 as i32,
            operation: operation.into(),
        }
    }

    /// # Safety
    ///
    /// `raw` must be alive.
    unsafe fn apply(self, raw: NonNull<ibv_qp>) -> io::Result<()> {
        // SAFETY: the attributes are plain integers.
        let mut attributes = unsafe { ptr::read(&*self.attributes) };
        // SAFETY: the caller guarantees that the queue pair is alive.
        let code = unsafe { ibv_modify_qp(raw.as_ptr(), &mut attributes, self.mask) };
        check_code(code, &self.operation)
    }
}

/// Connects a queue pair on any thread. On RoCE it blocks for up to a second in neighbour discovery.
#[derive(Clone)]
pub(crate) struct ConnectJob {
    raw: NonNull<ibv_qp>,
    transitions: [Transition; 2],
    _token: Arc<()>,
}

// SAFETY: libibverbs is thread-safe, and the token keeps the queue pair alive.
unsafe impl Send for ConnectJob {}

impl ConnectJob {
    pub fn run(self) -> io::Result<()> {
        // SAFETY: `PendingConnect` does not release the queue pair while `self` holds the token.
        self.transitions
            .into_iter()
            .try_for_each(|transition| unsafe { transition.apply(self.raw) })
    }
}

/// Keeps a queue pair alive for its [`ConnectJob`]. If the job still exists when this is dropped,
/// as when the node exits, the drop waits for it.
pub(crate) struct PendingConnect {
    _queue_pair: Rc<QueuePair>,
    token: Arc<()>,
}

impl Drop for PendingConnect {
    fn drop(&mut self) {
        while Arc::get_mut(&mut self.token).is_none() {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Returns the smallest exponent for which all attempts, of 4.096 µs × 2^exponent each, take at
/// least `retry_time`.
fn to_ack_timeout(retry_time: Duration) -> u8 {
    let attempt_seconds = retry_time.as_secs_f64() / f64::from(RETRY_COUNT + 1);
    (attempt_seconds / 4.096e-6).log2().ceil().clamp(1.0, 31.0) as u8
}

/// Calls `create` with decreasing inline sizes until it succeeds.
fn create_with_max_inline<T>(create: impl Fn(u32) -> io::Result<T>) -> io::Result<T> {
    let [largest, smaller @ ..] = INLINE_SIZES;
    smaller.into_iter().fold(create(largest), |result, size| result.or_else(|_| create(size)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn to_ack_timeout_rounds_up_and_is_never_unlimited() {
        let times = [0.0, 0.9, 7.0, 1e9].map(Duration::from_secs_f64);
        assert_eq!(times.map(to_ack_timeout), [1, 15, 18, 31]);
    }

    #[test]
    fn create_with_max_inline_uses_largest_accepted_size() {
        for (limit, expected) in [(1024, 256), (216, 128), (101, 96), (0, 0)] {
            let device = |size| (size <= limit).then_some(size).ok_or(io::Error::other("refused"));
            assert_eq!(create_with_max_inline(device).unwrap(), expected);
        }
    }
}
