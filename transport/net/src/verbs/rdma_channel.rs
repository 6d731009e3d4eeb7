//! A byte stream to one peer, made of RDMA writes with immediate data into a ring buffer at each
//! end.

use std::{
    io::{self, IoSlice},
    rc::Rc,
};

use serde::{Deserialize, Serialize};

use super::{
    Completion, Device, Registration,
    completions::{RECEIVE_DEPTH, SEND_DEPTH},
    credits::{Credits, MAX_RING_BYTES},
    queue_pair::{ConnectJob, PendingConnect, QueuePair, QueuePairAddress, WriteRequest},
};
use wireup_shm::Region;
use wireup_types::{NodeId, PathSettings, RemoteMemory, TrafficCounters};

/// The ring buffer sizes to try. The second is for a low `RLIMIT_MEMLOCK`.
const RING_SIZES: [usize; 2] = [MAX_RING_BYTES / 2, 8 << 10];
/// The largest MTU.
const PROBE_LEN: usize = 4096;
/// One completion frees this many slots of the send queue.
const SIGNAL_INTERVAL: u8 = SEND_DEPTH / 4;

// A work request's id holds, from the most significant bit: the peer (32 bits), the channel's
// serial number (16), whether it is a send (8), and the number of sends posted, including this one
// (8).
const SEND_FLAG: u64 = 1 << 8;

/// The parameters that a peer needs to connect to a channel.
#[derive(Serialize, Deserialize)]
pub(crate) struct Endpoint {
    queue_pair: QueuePairAddress,
    ring: RemoteMemory,
    size: usize,
}

impl Completion<'_> {
    /// The peer of the channel to which this completion belongs.
    pub fn peer(&self) -> NodeId {
        NodeId((self.request_id() >> 32) as u32)
    }
}

pub(crate) struct RdmaChannel {
    // Declared first, so that it is destroyed before its memory is deregistered.
    queue_pair: Rc<QueuePair>,
    inbound: Registration,
    /// Mirrors the peer's ring buffer, so that a range is free here when it is free there. The
    /// device may read a reused range to retransmit, but the peer's device discards a duplicate
    /// packet.
    staging: Registration,
    target: RemoteMemory,
    credits: Credits,
    id: u64,
    /// `posted`, `signalled` and `completed` count sends modulo 256.
    posted: u8,
    signalled: u8,
    completed: u8,
}

impl RdmaChannel {
    /// `serial` distinguishes its completions from those of earlier channels to `peer`.
    pub fn new(device: &Device, peer: NodeId, serial: u16) -> io::Result<Self> {
        let queue_pair = Rc::new(QueuePair::new(device)?);
        let register_rings = |size| -> io::Result<_> {
            let inbound = device.register_target(Region::anonymous(size)?)?;
            Ok((inbound, device.register_source(Region::anonymous(size)?)?))
        };
        let (inbound, staging) =
            register_rings(RING_SIZES[0]).or_else(|_| register_rings(RING_SIZES[1]))?;
        let id = u64::from(peer.0) << 32 | u64::from(serial) << 16;
        (0..RECEIVE_DEPTH).try_for_each(|_| queue_pair.post_receive(id))?;
        let target = RemoteMemory { address: 0, key: 0 };
        let credits = Credits::new(inbound.region().len());
        Ok(Self {
            queue_pair,
            inbound,
            staging,
            target,
            credits,
            id,
            posted: 0,
            signalled: 0,
            completed: 0,
        })
    }

    pub fn endpoint(&self) -> Endpoint {
        let size = self.inbound.region().len();
        Endpoint { queue_pair: self.queue_pair.address.clone(), ring: self.inbound.remote(), size }
    }

    pub fn get_serial(&self) -> u16 {
        (self.id >> 16) as u16
    }

    /// Returns the job that makes the channel ready to receive. It may send once the peer has done
    /// the same.
    pub fn prepare_connect(
        &mut self,
        device: &Device,
        peer: &Endpoint,
        settings: &PathSettings,
    ) -> io::Result<(ConnectJob, PendingConnect)> {
        self.target = peer.ring;
        self.credits = Credits::new(peer.size.clamp(RING_SIZES[1], self.inbound.region().len()));
        self.queue_pair.prepare_connect(device, &peer.queue_pair, settings)
    }

    /// Posts as many bytes of `slices` as the credits allow, and returns that number.
    pub fn write(
        &mut self,
        slices: &[IoSlice],
        traffic: &mut TrafficCounters,
    ) -> io::Result<usize> {
        let total: usize = slices.iter().map(|slice| slice.len()).sum();
        let mut remaining_slices = slices.iter();
        let (mut current, mut written) = (&[][..], 0);
        while written < total && self.has_send_slot() {
            let len = (total - written).min(self.credits.max_write_len());
            let Some((range, immediate)) = self.credits.spend(len) else { break };
            let mut offset = range.start;
            while offset < range.end {
                if current.is_empty() {
                    current = remaining_slices.next().expect("the slices hold `total` bytes");
                }
                let (chunk, remainder) = current.split_at(current.len().min(range.end - offset));
                self.staging.region().write(offset, chunk);
                (offset, current) = (offset + chunk.len(), remainder);
            }
            let (id, signalled) = self.take_send_slot(false);
            let target = self.target.with_offset(range.start);
            let source = Some((self.staging.region().read(range), &self.staging));
            self.queue_pair.post_write(WriteRequest {
                id,
                source,
                target,
                immediate: Some(immediate),
                signalled,
            })?;
            written += len;
            traffic.verbs_requests += 1;
            traffic.verbs_bytes += len as u64;
        }
        Ok(written)
    }

    /// Posts a zero-copy write of `source` to `target`, ordered before later writes. Returns false
    /// if the send queue is full.
    pub fn write_remote(
        &mut self,
        source: (&[u8], &Registration),
        target: RemoteMemory,
        traffic: &mut TrafficCounters,
    ) -> io::Result<bool> {
        if !self.has_send_slot() {
            return Ok(false);
        }
        let (id, signalled) = self.take_send_slot(false);
        self.queue_pair.post_write(WriteRequest {
            id,
            source: Some(source),
            target,
            immediate: None,
            signalled,
        })?;
        traffic.verbs_requests += 1;
        traffic.verbs_remote_write_bytes += source.0.len() as u64;
        Ok(true)
    }

    /// Returns credits if the peer may need them and no write has piggybacked them.
    pub fn return_credits(&mut self, traffic: &mut TrafficCounters) -> io::Result<()> {
        if self.credits.must_return_credits()
            && self.has_send_slot()
            && let Some((_, immediate)) = self.credits.spend(0)
        {
            self.post_empty(Some(immediate))?;
            traffic.verbs_requests += 1;
        }
        Ok(())
    }

    /// Tests the path before its first use with a full-size packet, since a switch may have a
    /// smaller MTU than both ports. The write makes no completion at the peer, and the stream's
    /// first bytes overwrite it.
    pub fn probe(&mut self) -> io::Result<()> {
        let (id, signalled) = self.take_send_slot(true);
        let source = Some((self.staging.region().read(0..PROBE_LEN), &self.staging));
        self.queue_pair.post_write(WriteRequest {
            id,
            source,
            target: self.target,
            immediate: None,
            signalled,
        })
    }

    /// Whether the peer's device has acknowledged every posted write. If not, this ensures that a
    /// completion follows.
    pub fn poll_drained(&mut self) -> io::Result<bool> {
        if self.signalled != self.posted && self.has_send_slot() {
            self.post_empty(None)?;
        }
        Ok(self.completed == self.posted)
    }

    pub fn owns(&self, completion: &Completion) -> bool {
        completion.request_id() >> 16 == self.id >> 16
    }

    /// Handles a completion of this channel. Returns the bytes of a receive, and `None` for a send.
    pub fn handle_completion(&mut self, completion: &Completion) -> io::Result<Option<&[u8]>> {
        let immediate = completion.immediate_data()?;
        if completion.request_id() & SEND_FLAG != 0 {
            self.completed = completion.request_id() as u8;
            return Ok(None);
        }
        self.queue_pair.post_receive(self.id)?;
        let range = self.credits.receive(immediate);
        let range = range
            .ok_or_else(|| io::Error::other("the peer sent a write that exceeds its credits"))?;
        // A receive completes only after this write and all earlier ones are in memory, and the
        // provider's poll includes the memory barrier. The peer does not overwrite these bytes
        // until the credit is returned, which requires `&mut self`.
        Ok(Some(self.inbound.region().read(range)))
    }

    fn post_empty(&mut self, immediate: Option<u32>) -> io::Result<()> {
        let (id, signalled) = self.take_send_slot(immediate.is_none());
        self.queue_pair.post_write(WriteRequest {
            id,
            source: None,
            target: self.target,
            immediate,
            signalled,
        })
    }

    fn has_send_slot(&self) -> bool {
        self.posted.wrapping_sub(self.completed) < SEND_DEPTH
    }

    /// Returns the next send's id, and whether to request its completion.
    fn take_send_slot(&mut self, signal: bool) -> (u64, bool) {
        self.posted = self.posted.wrapping_add(1);
        let signal = signal || self.posted.wrapping_sub(self.signalled) >= SIGNAL_INTERVAL;
        if signal {
            self.signalled = self.posted;
        }
        (self.id | SEND_FLAG | u64::from(self.posted), signal)
    }
}
