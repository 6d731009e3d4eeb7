//! A table whose keys are consecutive IDs, of which old ones can be removed.

use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};

/// A map from IDs that are added in ascending order. A lookup takes constant time for the IDs below the
/// first gap, such as those of a job's first namespace, and is otherwise a binary search.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct IdMap<Id, T>(Vec<(Id, T)>);

impl<Id, T> Default for IdMap<Id, T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<Id: Copy + Ord + Into<usize>, T> IdMap<Id, T> {
    /// Adds `value`. Panics unless `id` is greater than all IDs in the map.
    pub fn push(&mut self, id: Id, value: T) -> &mut T {
        assert!(self.0.last().is_none_or(|(last, _)| *last < id), "IDs are added in order");
        &mut self.0.push_mut((id, value)).1
    }

    #[inline]
    fn find_index(&self, id: Id) -> Option<usize> {
        match self.0.get(id.into()) {
            Some((other, _)) if *other == id => Some(id.into()),
            _ => self.search(id),
        }
    }

    #[inline(never)]
    fn search(&self, id: Id) -> Option<usize> {
        self.0.binary_search_by_key(&id, |(other, _)| *other).ok()
    }

    /// Returns the value of `id`, if the map has that ID.
    #[inline]
    pub fn get(&self, id: Id) -> Option<&T> {
        self.find_index(id).map(|index| &self.0[index].1)
    }

    /// Returns the value of `id`, if the map has that ID.
    #[inline]
    pub fn get_mut(&mut self, id: Id) -> Option<&mut T> {
        self.find_index(id).map(|index| &mut self.0[index].1)
    }

    /// Removes `ids`, which must be ascending.
    pub fn remove_all(&mut self, ids: &[Id]) {
        self.0.retain(|(id, _)| ids.binary_search(id).is_err());
    }

    /// Iterates in ascending order of ID.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (Id, &T)> {
        self.0.iter().map(|(id, value)| (*id, value))
    }

    /// Iterates over the values in ascending order of ID.
    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.iter_mut().map(|(_, value)| value)
    }

    /// Returns the value with the lowest ID.
    pub fn first(&self) -> Option<&T> {
        self.0.first().map(|(_, value)| value)
    }
}

impl<Id: Copy + Ord + Into<usize>, T> FromIterator<(Id, T)> for IdMap<Id, T> {
    fn from_iter<I: IntoIterator<Item = (Id, T)>>(entries: I) -> Self {
        let mut map = Self::default();
        entries.into_iter().for_each(|(id, value)| _ = map.push(id, value));
        map
    }
}

impl<Id: Copy + Ord + Into<usize>, T> Index<Id> for IdMap<Id, T> {
    type Output = T;

    #[inline]
    fn index(&self, id: Id) -> &T {
        self.get(id).expect("the ID is in the map")
    }
}

impl<Id: Copy + Ord + Into<usize>, T> IndexMut<Id> for IdMap<Id, T> {
    #[inline]
    fn index_mut(&mut self, id: Id) -> &mut T {
        self.get_mut(id).expect("the ID is in the map")
    }
}

#[test]
fn get_finds_exactly_the_remaining_ids_after_any_removal() {
    for mask in 0..64 {
        let is_removed = |id: &usize| mask >> id & 1 == 1;
        let mut map = IdMap::from_iter((0..6usize).map(|id| (id, id * 10)));
        map.remove_all(&Vec::from_iter((0..6).filter(is_removed)));
        for id in 0..8 {
            assert_eq!(map.get(id).copied(), (id < 6 && !is_removed(&id)).then_some(id * 10));
        }
    }
}
