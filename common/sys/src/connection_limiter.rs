//! Chooses which unauthenticated connection a listener closes when it holds too many.

use std::collections::BTreeMap;

/// A listener's connections of type `C` in order of arrival, each with its source `S`, such as an
/// IP address or a uid.
///
/// A connection is *pending* from [`insert`](Self::insert) until
/// [`clear_pending`](Self::clear_pending), and only a pending one is ever selected for eviction.
/// The limiter performs no I/O: the caller closes the selected connection, and may read it once
/// more first. If every connection has the same timeout, the
/// [oldest pending one](Self::find_oldest_pending) has the earliest deadline.
///
/// Connection ids start at 0, increase and are never reused, so they can serve as poll tokens.
#[derive(Debug)]
pub struct ConnectionLimiter<S, C> {
    entries: BTreeMap<usize, Entry<S, C>>,
    next_id: usize,
}

#[derive(Debug)]
struct Entry<S, C> {
    source: S,
    connection: C,
    is_pending: bool,
}

impl<S, C> Default for ConnectionLimiter<S, C> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), next_id: 0 }
    }
}

impl<S: PartialEq, C> ConnectionLimiter<S, C> {
    /// The id that the next [`insert`](Self::insert) will return.
    pub fn next_id(&self) -> usize {
        self.next_id
    }

    /// Adds a pending connection and returns its id.
    pub fn insert(&mut self, source: S, connection: C) -> usize {
        let id = self.next_id;
        self.next_id += 1;
        self.entries.insert(id, Entry { source, connection, is_pending: true });
        id
    }

    /// Exempts connection `id` from eviction. Returns whether it was pending.
    pub fn clear_pending(&mut self, id: usize) -> bool {
        self.entries.get_mut(&id).is_some_and(|entry| std::mem::take(&mut entry.is_pending))
    }

    /// Returns connection `id`, unless it has been removed.
    pub fn get(&self, id: usize) -> Option<&C> {
        self.entries.get(&id).map(|entry| &entry.connection)
    }

    /// Returns connection `id` mutably, unless it has been removed.
    pub fn get_mut(&mut self, id: usize) -> Option<&mut C> {
        self.entries.get_mut(&id).map(|entry| &mut entry.connection)
    }

    /// Removes connection `id` and returns it.
    pub fn remove(&mut self, id: usize) -> Option<C> {
        self.entries.remove(&id).map(|entry| entry.connection)
    }

    /// Removes the connections for which `keep` returns false.
    pub fn retain(&mut self, mut keep: impl FnMut(&C) -> bool) {
        self.entries.retain(|_, entry| keep(&entry.connection));
    }

    /// Every connection with its id, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = (usize, &C)> {
        self.entries.iter().map(|(&id, entry)| (id, &entry.connection))
    }

    /// Counts the connections from `source`, pending or not.
    pub fn count_from(&self, source: &S) -> usize {
        self.entries.values().filter(|entry| entry.source == *source).count()
    }

    /// Returns the id of the oldest pending connection.
    pub fn find_oldest_pending(&self) -> Option<usize> {
        self.pending().next().map(|(id, _)| id)
    }

    /// Returns the id of the oldest pending connection from `source`.
    pub fn find_oldest_pending_from(&self, source: &S) -> Option<usize> {
        self.pending().find(|(_, other)| *other == source).map(|(id, _)| id)
    }

    /// Selects a connection to evict if more than `max_pending` are pending.
    ///
    /// It prefers the oldest other connection from the newest one's source, so that a flood from
    /// one source does not evict the connections of others. Failing that, it selects the oldest.
    pub fn select_eviction(&self, max_pending: usize) -> Option<usize> {
        self.pending().nth(max_pending)?;
        let (newest, source) = self.pending().next_back()?;
        let same_source = self.find_oldest_pending_from(source).filter(|&id| id != newest);
        same_source.or_else(|| self.find_oldest_pending())
    }

    fn pending(&self) -> impl DoubleEndedIterator<Item = (usize, &S)> {
        let pending = self.entries.iter().filter(|(_, entry)| entry.is_pending);
        pending.map(|(&id, entry)| (id, &entry.source))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One pending connection for each character of `sources`, whose value is its id.
    fn build_limiter(sources: &str) -> ConnectionLimiter<char, usize> {
        let mut limiter = ConnectionLimiter::default();
        for source in sources.chars() {
            let id = limiter.next_id();
            assert_eq!(limiter.insert(source, id), id);
        }
        limiter
    }

    #[test]
    fn select_eviction_returns_none_within_limit() {
        assert_eq!(build_limiter("").select_eviction(0), None);
        assert_eq!(build_limiter("aab").select_eviction(3), None);
    }

    #[test]
    fn select_eviction_prefers_oldest_from_flooding_source() {
        assert_eq!(build_limiter("abbb").select_eviction(3), Some(1));
    }

    #[test]
    fn select_eviction_falls_back_to_oldest_for_new_source() {
        assert_eq!(build_limiter("abbc").select_eviction(3), Some(0));
        assert_eq!(build_limiter("a").select_eviction(0), Some(0));
    }

    #[test]
    fn clear_pending_exempts_from_eviction_but_not_from_source_count() {
        let mut limiter = build_limiter("abaa");
        assert!(limiter.clear_pending(0));
        assert!(!limiter.clear_pending(0));
        assert_eq!(limiter.select_eviction(3), None);
        assert_eq!(limiter.select_eviction(2), Some(2));
        assert_eq!(limiter.find_oldest_pending(), Some(1));
        assert_eq!(limiter.find_oldest_pending_from(&'a'), Some(2));
        assert_eq!(limiter.count_from(&'a'), 3);
    }

    #[test]
    fn insert_does_not_reuse_ids_of_removed_connections() {
        let mut limiter = build_limiter("aaa");
        assert_eq!(limiter.remove(2), Some(2));
        limiter.retain(|&connection| connection != 0);
        assert_eq!(limiter.insert('a', 7), 3);
        assert_eq!(limiter.iter().collect::<Vec<_>>(), [(1, &1), (3, &7)]);
        assert_eq!(limiter.get(2), None);
        assert!(!limiter.clear_pending(2));
    }
}
