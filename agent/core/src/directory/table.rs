//! A table of published values, and the rules for which process sees which.

use std::collections::BTreeMap;

use foldhash::HashMap;
use wireup_protocol::{
    frame,
    peer::{DirectoryRecord, ProcLocation},
    service::Persistence,
};
use wireup_types::{JobId, ProcId, Range, Value, limits::OVERHEAD_BYTES};

/// Whether `other` lies within `range`, as seen from `origin`.
fn is_in_range(origin: ProcLocation, other: ProcLocation, range: Range) -> bool {
    match range {
        Range::ProcLocal => origin.id == other.id,
        Range::Local => origin.node == other.node,
        Range::Namespace => origin.id.job == other.id.job,
        _ => true,
    }
}

/// Estimates the memory that `record` takes, in bytes.
pub(super) fn estimate_size(record: &DirectoryRecord) -> usize {
    record.key.len() + record.value.len() + OVERHEAD_BYTES
}

pub(super) fn create_records(
    publisher: ProcLocation,
    range: Range,
    persistence: Persistence,
    values: &[(String, Value)],
) -> Vec<DirectoryRecord> {
    let create_record = |(key, value): &(String, Value)| {
        let mut encoded = Vec::with_capacity(frame::encoded_len(value));
        value.encode(&mut encoded);
        DirectoryRecord { publisher, range, persistence, key: key.clone(), value: encoded.into() }
    };
    values.iter().map(create_record).collect()
}

#[derive(Default)]
pub(super) struct RecordTable {
    by_key: BTreeMap<String, Vec<DirectoryRecord>>,
    /// The sum of [`estimate_size`] over each publisher's records.
    published_bytes: HashMap<ProcId, usize>,
}

/// Removes the `records` that satisfy `predicate`, and returns whether there were any.
fn remove_from(
    records: &mut Vec<DirectoryRecord>,
    published_bytes: &mut HashMap<ProcId, usize>,
    predicate: impl Fn(&DirectoryRecord) -> bool,
) -> bool {
    let initial_count = records.len();
    for record in records.extract_if(.., |record| predicate(record)) {
        let sum =
            published_bytes.remove(&record.publisher.id).unwrap_or(0) - estimate_size(&record);
        published_bytes.extend((sum > 0).then_some((record.publisher.id, sum)));
    }
    records.len() < initial_count
}

impl RecordTable {
    fn get_all(&self, key: &str) -> impl Iterator<Item = &DirectoryRecord> {
        self.by_key.get(key).into_iter().flatten()
    }

    pub fn iter(&self) -> impl Iterator<Item = &DirectoryRecord> {
        self.by_key.values().flatten()
    }

    /// Whether `publisher` would duplicate a record by publishing `key` in `range`.
    pub fn is_duplicate(&self, key: &str, publisher: ProcLocation, range: Range) -> bool {
        self.get_all(key)
            .any(|record| record.range == range && is_in_range(record.publisher, publisher, range))
    }

    /// Lists the namespace of each process that has records, in no particular order.
    pub fn list_publisher_jobs(&self) -> impl Iterator<Item = JobId> {
        self.published_bytes.keys().map(|publisher| publisher.job)
    }

    pub fn get_published_bytes(&self, publisher: ProcId) -> usize {
        self.published_bytes.get(&publisher).copied().unwrap_or(0)
    }

    pub fn extend(&mut self, records: Vec<DirectoryRecord>) {
        for record in records {
            *self.published_bytes.entry(record.publisher.id).or_default() += estimate_size(&record);
            self.by_key.entry(record.key.clone()).or_default().push(record);
        }
    }

    /// The reader and the publisher must each be in the other's range. A record that was published
    /// in exactly `range` takes precedence.
    pub fn find(&self, key: &str, reader: ProcLocation, range: Range) -> Option<&DirectoryRecord> {
        self.get_all(key)
            .filter(|record| {
                is_in_range(record.publisher, reader, record.range)
                    && is_in_range(reader, record.publisher, range)
            })
            .min_by_key(|record| record.range != range)
    }

    /// Returns whether there was such a record.
    pub fn remove(&mut self, key: &str, publisher: ProcId, range: Range) -> bool {
        let Some(records) = self.by_key.get_mut(key) else { return false };
        let is_removed = remove_from(records, &mut self.published_bytes, |record| {
            record.publisher.id == publisher && record.range == range
        });
        if records.is_empty() {
            self.by_key.remove(key);
        }
        is_removed
    }

    /// Removes the `keys` of `publisher`, or all its keys in `range` if `keys` is empty. Returns
    /// false if keys are named and none of them exists.
    pub fn unpublish(&mut self, publisher: ProcId, range: Range, keys: &[String]) -> bool {
        if keys.is_empty() {
            self.remove_if(|record| record.publisher.id == publisher && record.range == range);
        }
        keys.iter().fold(keys.is_empty(), |found, key| self.remove(key, publisher, range) | found)
    }

    /// Removes the records that last only as long as `publisher`. Returns whether there were any.
    pub fn expire_process(&mut self, publisher: ProcId) -> bool {
        self.remove_if(|record| {
            record.publisher.id == publisher && record.persistence == Persistence::Process
        })
    }

    /// Removes the records that last only as long as the namespace `job`.
    pub fn expire_namespace(&mut self, job: JobId) {
        self.remove_if(|record| {
            record.publisher.id.job == job && record.persistence == Persistence::Namespace
        });
    }

    /// Removes all records of `key`.
    pub fn remove_key(&mut self, key: &str) {
        if let Some(mut records) = self.by_key.remove(key) {
            remove_from(&mut records, &mut self.published_bytes, |_| true);
        }
    }

    /// Returns whether any record satisfied `predicate`.
    pub fn remove_if(&mut self, predicate: impl Fn(&DirectoryRecord) -> bool) -> bool {
        let mut is_any_removed = false;
        self.by_key.retain(|_, records| {
            is_any_removed |= remove_from(records, &mut self.published_bytes, &predicate);
            !records.is_empty()
        });
        is_any_removed
    }
}
