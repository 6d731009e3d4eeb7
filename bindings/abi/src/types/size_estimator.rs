//! Estimates the size of a C value before it is copied or freed, by a traversal that allocates
//! nothing. [`alloc_check`] describes how the estimate is used.
//!
//! A malformed item counts as empty here. Copying it returns the error.

use std::mem::needs_drop;

use wireup_types::{MAX_NESTING, Value, alloc_check, limits::VALUE_BYTES};

use super::Element;
use crate::Result;

/// The limit for one value. Arrays that alias their items can describe more items than fit in
/// memory.
const MAX_ITEMS: usize = 1 << 28;

/// What will be done with a value, which determines the limits that apply.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// It is copied once, within this process.
    Copy,
    /// It is copied once and stored.
    Put,
    /// It is passed to a call that may keep several copies.
    Send,
    /// It is freed. Only its nesting depth is checked.
    Free,
}

/// The totals of the items traversed so far.
pub struct SizeEstimator {
    purpose: Purpose,
    depth: usize,
    item_count: usize,
    encoded_bytes: usize,
    /// An upper bound on the memory of one copy.
    memory_bytes: usize,
}

impl SizeEstimator {
    /// Fails if one of `items` exceeds a limit, or if there is not enough memory for `purpose`.
    #[inline]
    pub fn check_items<T: Element>(items: &[T], purpose: Purpose) -> Result {
        Self::check_with(purpose, |estimator| {
            items.iter().try_for_each(|item| {
                (estimator.item_count, estimator.encoded_bytes) = (0, 0);
                estimator.memory_bytes = estimator.memory_bytes.saturating_add(size_of::<T>());
                item.estimate_size(estimator)
            })
        })
    }

    /// Like [`Self::check_items`], for the items that `walk` traverses.
    #[inline]
    pub(super) fn check_with(purpose: Purpose, walk: impl FnOnce(&mut Self) -> Result) -> Result {
        let mut estimator =
            Self { purpose, depth: 0, item_count: 0, encoded_bytes: 0, memory_bytes: 0 };
        walk(&mut estimator)?;
        alloc_check::check_available(estimator.memory_bytes.saturating_mul(match purpose {
            Purpose::Free => 0,
            Purpose::Copy | Purpose::Put => 1,
            Purpose::Send => 4,
        }))
    }

    /// If true, borrowed values and strings may already be freed, and must not be read.
    pub(super) fn is_for_freeing(&self) -> bool {
        self.purpose == Purpose::Free
    }

    /// Runs `walk` one nesting level deeper.
    pub(super) fn descend(&mut self, walk: impl FnOnce(&mut Self) -> Result) -> Result {
        if self.depth == MAX_NESTING {
            return Err(wireup_sys::report_value_limit(wireup_types::ValueLimitError::TooDeep));
        }
        self.depth += 1;
        walk(self)?;
        self.depth -= 1;
        Ok(())
    }

    /// Adds a string or a byte object.
    #[inline]
    pub(super) fn add_bytes(&mut self, get_len: impl FnOnce() -> usize) -> Result {
        let len = if self.is_for_freeing() { 0 } else { get_len() };
        self.add(0, len, len + 32)
    }

    /// Adds `count` values, each of which takes `item_size` bytes in C.
    pub(super) fn add_values(&mut self, count: usize, item_size: usize) -> Result {
        // An item that is larger than a number needs its own allocation.
        let memory_bytes = size_of::<Value>() + if item_size > 8 { item_size + 96 } else { 0 };
        self.add(count, count.saturating_mul(item_size.min(8)), count.saturating_mul(memory_bytes))
    }

    /// Adds an array, and what its items own.
    pub(super) fn add_array<T: Element>(&mut self, items: Result<&[T]>) -> Result {
        let items = items.unwrap_or_default();
        self.add_values(items.len(), size_of::<T>())?;
        self.descend(|estimator| match needs_drop::<T>() {
            true => items.iter().try_for_each(|item| item.estimate_size(estimator)),
            false => items.first().map_or(Ok(()), |item| item.estimate_size(estimator)),
        })
    }

    #[inline]
    fn add(&mut self, item_count: usize, encoded_bytes: usize, memory_bytes: usize) -> Result {
        self.item_count = self.item_count.saturating_add(item_count);
        self.encoded_bytes = self.encoded_bytes.saturating_add(encoded_bytes);
        self.memory_bytes = self.memory_bytes.saturating_add(memory_bytes);
        match self.purpose {
            Purpose::Put | Purpose::Send if self.encoded_bytes > VALUE_BYTES => {
                Err(wireup_sys::report_value_limit(wireup_types::ValueLimitError::TooLarge))
            }
            Purpose::Copy if self.item_count > MAX_ITEMS => Err(wireup_sys::report_value_limit(
                wireup_types::ValueLimitError::TooManyItems(MAX_ITEMS),
            )),
            _ => Ok(()),
        }
    }
}
