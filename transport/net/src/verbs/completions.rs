//! A device's completion queues, and the completion channel that they share.
//!
//! Many providers cannot resize a queue, so when every queue is fully reserved, a larger one is
//! added.
#![allow(unsafe_code)]

use std::{
    cell::{Cell, RefCell},
    ffi::CStr,
    io,
    mem::MaybeUninit,
    os::fd::BorrowedFd,
    ptr::{self, NonNull},
    rc::Rc,
};

use super::library::{
    ibv_ack_cq_events, ibv_comp_channel, ibv_cq, ibv_create_comp_channel, ibv_create_cq,
    ibv_destroy_comp_channel, ibv_destroy_cq, ibv_get_cq_event, ibv_poll_cq, ibv_req_notify_cq,
    ibv_wc, ibv_wc_status, ibv_wc_status_str,
};

pub(super) const SEND_DEPTH: u8 = 128;
pub(super) const RECEIVE_DEPTH: usize = 64;
/// A failed queue pair flushes every request. Some providers keep those completions after it is
/// destroyed, and its replacement's receives may complete before the next poll.
const MAX_COMPLETIONS: usize = SEND_DEPTH as usize + 2 * RECEIVE_DEPTH;

use super::{check_code, check_created, handles::Context, operation_error};

/// Providers add an entry, and round up to a power of two.
const CAPACITIES: [i32; 4] = [(1 << 10) - 1, (1 << 12) - 1, (1 << 14) - 1, (1 << 16) - 1];
const POLL_BATCH: usize = 16;

/// The completion of one work request.
pub(crate) struct Completion<'a>(&'a ibv_wc);

impl Completion<'_> {
    pub(super) fn request_id(&self) -> u64 {
        self.0.wr_id
    }

    /// Returns the immediate data, which is valid only for a receive, or the request's error.
    pub(super) fn immediate_data(&self) -> io::Result<u32> {
        if self.0.status == ibv_wc_status::IBV_WC_SUCCESS {
            // SAFETY: both fields of the union are `u32`.
            return Ok(u32::from_be(unsafe { self.0.imm_data_invalidated_rkey_union.imm_data }));
        }
        // SAFETY: it returns a static string for any value.
        let status = unsafe { CStr::from_ptr(ibv_wc_status_str(self.0.status)) };
        Err(io::Error::other(status.to_string_lossy()))
    }
}

struct CompletionChannel {
    raw: NonNull<ibv_comp_channel>,
    context: Rc<Context>,
}

impl Drop for CompletionChannel {
    fn drop(&mut self) {
        // SAFETY: its queues are destroyed and its context is open.
        unsafe { ibv_destroy_comp_channel(self.raw.as_ptr()) };
    }
}

pub(super) struct CompletionQueues {
    queues: RefCell<Vec<Rc<CompletionQueue>>>,
    channel: Rc<CompletionChannel>,
}

impl CompletionQueues {
    pub fn new(context: &Rc<Context>) -> io::Result<Self> {
        // SAFETY: the context is open, and `Channel` keeps it so.
        let raw = unsafe { ibv_create_comp_channel(context.as_ptr()) };
        let raw = NonNull::new(raw).ok_or_else(|| {
            operation_error("create a completion channel", &io::Error::last_os_error())
        })?;
        let channel = Rc::new(CompletionChannel { raw, context: context.clone() });
        let completions = Self { queues: RefCell::default(), channel };
        rustix::io::ioctl_fionbio(completions.channel_fd(), true)?;
        Ok(completions)
    }

    pub fn channel_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel holds its descriptor open for as long as it lives.
        unsafe { BorrowedFd::borrow_raw(self.channel.raw.as_ref().fd) }
    }

    /// Returns a queue with capacity for one more queue pair. Each reference counts as a queue
    /// pair.
    pub fn reserve_queue(&self) -> io::Result<Rc<CompletionQueue>> {
        let mut queues = self.queues.borrow_mut();
        // The reference in `queues` counts for the new queue pair.
        if let Some(queue) =
            queues.iter().find(|queue| Rc::strong_count(queue) <= queue.max_queue_pairs)
        {
            return Ok(queue.clone());
        }
        let capacity = CAPACITIES[queues.len().min(CAPACITIES.len() - 1)];
        // The device's limit or `RLIMIT_MEMLOCK` may still allow a small queue.
        let queue = CompletionQueue::new(&self.channel, capacity)
            .or_else(|_| CompletionQueue::new(&self.channel, CAPACITIES[0]))?;
        queues.push(queue.clone());
        Ok(queue)
    }

    /// Makes the next completion signal the channel. Earlier completions do not, so call
    /// [`drain`](Self::drain) between this and sleeping.
    pub fn arm(&self) -> io::Result<()> {
        for queue in self.queues.borrow().iter().filter(|queue| !queue.armed.replace(true)) {
            // SAFETY: the queue is alive.
            check_code(unsafe { ibv_req_notify_cq(queue.as_ptr(), 0) }, "arm a completion queue")?;
        }
        Ok(())
    }

    /// Reads the channel's events. A queue generates at most one each time it is armed.
    pub fn read_events(&self) {
        let queues = self.queues.borrow();
        let (mut raw, mut context) = (ptr::null_mut(), ptr::null_mut());
        while queues.iter().any(|queue| queue.armed.get())
            // SAFETY: the channel is alive.
            && unsafe { ibv_get_cq_event(self.channel.raw.as_ptr(), &mut raw, &mut context) } == 0
        {
            // SAFETY: the event names this queue, and the list keeps it alive.
            unsafe { ibv_ack_cq_events(raw, 1) };
            queues
                .iter()
                .filter(|queue| queue.as_ptr() == raw)
                .for_each(|queue| queue.armed.set(false));
        }
    }

    /// Passes every pending completion to `handle`, without a system call.
    pub fn drain(&self, mut handle: impl FnMut(Completion)) -> io::Result<()> {
        self.queues.borrow().iter().try_for_each(|queue| queue.drain(&mut handle))
    }
}

pub(super) struct CompletionQueue {
    raw: NonNull<ibv_cq>,
    /// How many queue pairs it can serve without overflowing.
    max_queue_pairs: usize,
    /// An event has been requested and not yet read.
    armed: Cell<bool>,
    _channel: Rc<CompletionChannel>,
}

impl CompletionQueue {
    fn new(channel: &Rc<CompletionChannel>, capacity: i32) -> io::Result<Rc<Self>> {
        // SAFETY: the context is open, and the channel is its own and outlives the queue.
        let raw = unsafe {
            let context = channel.context.as_ptr();
            ibv_create_cq(context, capacity, ptr::null_mut(), channel.raw.as_ptr(), 0)
        };
        Ok(Rc::new(Self {
            raw: check_created(raw, "create a completion queue")?,
            max_queue_pairs: capacity as usize / MAX_COMPLETIONS,
            armed: Cell::new(false),
            _channel: channel.clone(),
        }))
    }

    pub fn as_ptr(&self) -> *mut ibv_cq {
        self.raw.as_ptr()
    }

    fn drain(&self, handle: &mut impl FnMut(Completion)) -> io::Result<()> {
        let mut batch = [const { MaybeUninit::<ibv_wc>::zeroed() }; POLL_BATCH];
        loop {
            // SAFETY: the queue is alive, and `batch` holds `POLL_BATCH` entries.
            let count =
                unsafe { ibv_poll_cq(self.as_ptr(), POLL_BATCH as i32, batch.as_mut_ptr().cast()) };
            let count = usize::try_from(count)
                .map_err(|_| io::Error::other("cannot poll the completion queue"))?;
            for entry in &batch[..count] {
                // SAFETY: all its fields are integers, and began as zero.
                handle(Completion(unsafe { entry.assume_init_ref() }));
            }
            if count < POLL_BATCH {
                return Ok(());
            }
        }
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: each queue pair holds a reference to this, so none is left. All events that were
        // read have been acknowledged, so this does not block.
        unsafe { ibv_destroy_cq(self.as_ptr()) };
    }
}
