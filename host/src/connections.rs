//! Limits the connections that one user can make a host keep open.

use std::{
    net::Shutdown,
    os::unix::net::UnixStream,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use wireup_sys::ConnectionLimiter;

/// The connections accepted from one listening socket, by uid. Clones share the table.
#[derive(Clone, Default)]
pub(crate) struct ConnectionTable(Arc<Mutex<ConnectionLimiter<u32, Weak<LimitedConnection>>>>);

/// A connection that counts against its user's limit until it is dropped.
pub(crate) struct LimitedConnection {
    pub socket: UnixStream,
    id: usize,
}

impl ConnectionTable {
    /// Adds a connection of `uid`, or refuses it.
    ///
    /// A user who has `limit` connections gets another only by evicting the oldest one that has not
    /// completed its handshake, so idle connections cannot lock the user out. An evicted connection
    /// counts until its thread drops it, and the total never exceeds twice `limit`.
    pub fn try_insert(
        &self,
        socket: UnixStream,
        uid: u32,
        limit: usize,
    ) -> Option<Arc<LimitedConnection>> {
        let mut limiter = self.0.lock();
        limiter.retain(|connection| connection.strong_count() > 0);
        let count = limiter.count_from(&uid);
        if count >= limit {
            let evicted_id = limiter.find_oldest_pending_from(&uid)?;
            limiter.clear_pending(evicted_id);
            if let Some(evicted) = limiter.get(evicted_id).and_then(Weak::upgrade) {
                evicted.shut_down();
            }
        }
        (count < 2 * limit).then(|| {
            let connection = Arc::new(LimitedConnection { socket, id: limiter.next_id() });
            limiter.insert(uid, Arc::downgrade(&connection));
            connection
        })
    }

    /// Exempts `connection` from eviction. Returns false if it has already been evicted.
    pub fn complete_handshake(&self, connection: &LimitedConnection) -> bool {
        self.0.lock().clear_pending(connection.id)
    }

    /// Shuts down the read half of every connection. Queued responses can still be written.
    pub fn shut_down_reads(&self) {
        for connection in self.0.lock().iter().filter_map(|(_, connection)| connection.upgrade()) {
            let _already_closed = connection.socket.shutdown(Shutdown::Read);
        }
    }
}

impl LimitedConnection {
    pub fn shut_down(&self) {
        let _already_closed = self.socket.shutdown(Shutdown::Both);
    }
}
