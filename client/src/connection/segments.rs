//! The shared-memory segments of a client, and how its threads sleep and wake through them.

use std::{io, os::fd::BorrowedFd, time::Duration};

use wireup_protocol::segments::{ClientFlags, ClientSegment, NodeSegment};
use wireup_shm::{PinTable, Shared, Waiter};

/// How long a thread sleeps before it checks that the agent is still alive.
pub const LIVENESS_CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub struct Segments {
    node: Shared<NodeSegment>,
    client: Shared<ClientSegment>,
}

impl Segments {
    /// Maps the segments that the agent has passed.
    pub(super) fn map(node: BorrowedFd<'_>, client: BorrowedFd<'_>) -> io::Result<Self> {
        Ok(Self { node: Shared::map(node)?, client: Shared::map(client)? })
    }

    /// Creates segments that no other process maps. A singleton's threads wake each other with them.
    pub(super) fn create_private() -> io::Result<Self> {
        Ok(Self {
            node: Shared::create("wireup-node")?.0,
            client: Shared::create("wireup-client")?.0,
        })
    }

    #[inline]
    pub fn node(&self) -> &NodeSegment {
        &self.node
    }

    #[inline]
    pub(super) fn client(&self) -> &ClientSegment {
        &self.client
    }

    #[inline]
    pub fn flags(&self) -> &ClientFlags {
        &self.client.flags
    }

    #[inline]
    pub fn pins(&self) -> &PinTable {
        &self.client.pins
    }

    /// Prepares to sleep until the agent writes a message or frees space in the request pipe.
    pub(super) fn prepare_wait(&self) -> Waiter<'_> {
        let waiter = self.node.event_count.prepare_wait(0);
        waiter.register(&self.flags().update_waiters);
        waiter
    }

    /// Wakes the threads that wait for a call, after a change that this process has made itself.
    pub fn wake_callers(&self) {
        self.node.event_count.notify(self.flags().publish_update());
    }

    pub fn wake_progress_thread(&self) {
        self.node.event_count.notify(self.flags().event_waiters.take());
    }
}
