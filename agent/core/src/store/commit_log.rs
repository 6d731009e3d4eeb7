//! Stores what local ranks commit, and records which of those entries other nodes may read.

use bytes::Bytes;
use foldhash::HashMap;
use wireup_protocol::store::{Entry, REMOTE_CONTEXT, StoreKey};
use wireup_types::{Encoded, IdMap, ProcId, Scope};

use super::{
    selection::{Selection, export_entry},
    writer::Store,
};
use crate::{
    context::Context,
    error::Result,
    interface::{ClientId, Output},
    quota::Resource,
};

/// The commit log of each local rank.
#[derive(Debug, Default)]
pub(crate) struct CommitLogs(IdMap<ClientId, CommitLog>);

/// What one rank has committed. A receiver's progress is a single version: it has all the current
/// entries up to that version.
#[derive(Debug, Default)]
pub(crate) struct CommitLog {
    /// The version of the rank's latest put.
    version: u64,
    has_committed: bool,
    has_remote_scope: bool,
    /// The entries that other nodes may read, in ascending order of version. The last is current.
    records: Vec<Record>,
    replaced_count: usize,
    /// The offsets of the `PMIX_GLOBAL` entries that a `PMIX_LOCAL` put has replaced on this node only.
    shadowed: HashMap<Box<[u8]>, u64>,
}

#[derive(Clone, Copy, Debug)]
struct Record {
    version: u64,
    offset: u64,
    size_bytes: u32,
    /// A later record has the same key, and `offset` is no longer valid.
    is_replaced: bool,
    /// An earlier record had the same key.
    is_replacement: bool,
}

impl CommitLogs {
    pub fn add_client(&mut self, client: ClientId) {
        self.0.push(client, CommitLog::default());
    }

    /// Removes the logs of the ascending `clients`.
    pub fn remove_clients(&mut self, store: &mut Store, clients: &[ClientId]) {
        clients.iter().for_each(|&client| self.clear(store, client));
        self.0.remove_all(clients);
    }

    pub fn get(&self, client: ClientId) -> &CommitLog {
        &self.0[client]
    }

    /// Stores a rank's `puts`. Returns false if they exceed its quota, which disconnects the rank.
    pub fn commit(
        &mut self,
        context: &mut Context,
        store: &mut Store,
        client: ClientId,
        puts: &[(Scope, String, Bytes)],
    ) -> Result<bool> {
        let (owner, log) = (context.clients[client].id, &mut self.0[client]);
        for (scope, name, value) in puts {
            let context_id = if *scope == Scope::Remote { REMOTE_CONTEXT } else { 0 };
            let key = StoreKey { context: context_id, ..StoreKey::new(owner, name) };
            let entry = Entry { key, version: log.version + 1, value: Encoded(value) };
            let is_exported = matches!(scope, Scope::Remote | Scope::Global);
            let Some(replaced) = log.plan_put(store, &entry, is_exported) else { continue };
            context.clients[client].quota.subtract(Resource::StoredBytes, replaced.charged_bytes);
            if !context.charge(client, Resource::StoredBytes, entry.size()) {
                return Ok(false);
            }
            log.apply_put(store, &entry, is_exported, replaced)?;
            if *scope == Scope::Global && log.has_remote_scope {
                let freed_bytes = delete_remote_value(store, key)?;
                context.clients[client].quota.subtract(Resource::StoredBytes, freed_bytes);
            }
        }
        log.has_committed = true;
        context.emit(Output::CommitStored(client));
        Ok(true)
    }

    /// Forgets the entries of a rank whose values are about to be dropped from the store.
    pub(super) fn clear(&mut self, store: &mut Store, client: ClientId) {
        let log = &mut self.0[client];
        let mut offsets: Vec<u64> = std::mem::take(&mut log.shadowed).into_values().collect();
        offsets.sort_unstable();
        offsets.into_iter().for_each(|offset| store.retire_entry(offset));
        (log.records, log.replaced_count) = (Vec::new(), 0);
    }
}

/// Empties the `PMIX_REMOTE` entry that a global put of `key` has replaced, which a Get with a group's
/// context would otherwise prefer. Returns the size of its value.
fn delete_remote_value(store: &mut Store, key: StoreKey<'_>) -> Result<usize> {
    let key = StoreKey { context: REMOTE_CONTEXT, ..key };
    let Some((_, Entry { version, value, .. })) = store.find_local(&key) else { return Ok(0) };
    let size_bytes = value.0.len();
    store.insert(&Entry { key, version, value: Encoded(&[]) }).map(|()| size_bytes)
}

/// The entries that a put replaces.
struct Replaced {
    /// The index of the record that other nodes read under the key.
    record_index: Option<usize>,
    /// The size of the rank's entries that are freed.
    charged_bytes: usize,
}

impl CommitLog {
    /// Whether the rank has committed, even if nothing.
    pub fn has_committed(&self) -> bool {
        self.has_committed
    }

    /// The version of the latest entry that other nodes may read, or zero.
    pub fn last_version(&self) -> u64 {
        self.records.last().map_or(0, |record| record.version)
    }

    /// Returns the entries under the name of `key`: without a context, and in the remote scope.
    fn find_entries<'a>(&self, store: &'a Store, key: StoreKey<'_>) -> [Option<Entry<'a>>; 2] {
        let find = |context| store.find_local(&StoreKey { context, ..key }).map(|(_, entry)| entry);
        [find(0), self.has_remote_scope.then(|| find(REMOTE_CONTEXT)).flatten()]
    }

    /// Returns the index of the current record for `name`, given its result of `find_entries`.
    fn find_record(
        &self,
        store: &Store,
        name: &[u8],
        entries: &[Option<Entry<'_>>],
    ) -> Option<usize> {
        let shadowed = self.shadowed.get(name).map(|&offset| store.get_entry(offset));
        entries.iter().flatten().chain(&shadowed).find_map(|entry| {
            let index = self.records.binary_search_by_key(&entry.version, |record| record.version);
            index.ok().filter(|&index| !self.records[index].is_replaced)
        })
    }

    /// Returns what `put` replaces, or `None` if it repeats the rank's latest put of that key.
    fn plan_put(&self, store: &Store, put: &Entry<'_>, is_exported: bool) -> Option<Replaced> {
        let entries = self.find_entries(store, put.key);
        let record_index = self.find_record(store, put.key.name, &entries);
        let exported_version = record_index.map(|index| self.records[index].version);
        let scope_index = usize::from(put.key.context != 0);
        // The entries of the host and of groups have version zero.
        let current = entries[scope_index].filter(|entry| entry.version > 0);
        let is_repeated = current.is_some_and(|current| {
            entries[1 - scope_index].is_none_or(|other| other.version < current.version)
                && (!is_exported || exported_version == Some(current.version))
                && current.value == put.value
        });
        let freed =
            current.filter(|current| is_exported || exported_version != Some(current.version));
        let shadowed = self.shadowed.get(put.key.name).filter(|_| is_exported);
        let charged_bytes = freed.map_or(0, |entry| entry.size())
            + shadowed.map_or(0, |&offset| store.get_entry(offset).size());
        (!is_repeated).then_some(Replaced { record_index, charged_bytes })
    }

    fn apply_put(
        &mut self,
        store: &mut Store,
        put: &Entry<'_>,
        is_exported: bool,
        Replaced { record_index, .. }: Replaced,
    ) -> Result<()> {
        let (offset, replaced_offset) = store.insert_local(put)?;
        self.version = put.version;
        self.has_remote_scope |= put.key.context != 0;
        let exported_offset = record_index.map(|index| self.records[index].offset);
        match replaced_offset {
            Some(old) if !is_exported && exported_offset == Some(old) => {
                self.shadowed.insert(put.key.name.into(), old);
            }
            Some(old) => store.retire_entry(old),
            None => {}
        }
        if !is_exported {
            return Ok(());
        }
        if let Some(index) = record_index {
            self.records[index].is_replaced = true;
            self.replaced_count += 1;
            if let Some(old) = self.shadowed.remove(put.key.name) {
                store.retire_entry(old);
            }
        }
        self.records.push(Record {
            version: put.version,
            offset,
            size_bytes: put.size() as u32,
            is_replaced: false,
            is_replacement: record_index.is_some(),
        });
        if self.replaced_count > self.records.len() / 2 {
            self.records.retain(|record| !record.is_replaced);
            self.replaced_count = 0;
        }
        Ok(())
    }

    /// Returns the entry that other nodes may read under `name`, in the form that they store.
    pub fn find_exported<'a>(
        &self,
        store: &'a Store,
        owner: ProcId,
        name: &str,
    ) -> Option<Entry<'a>> {
        let key = StoreKey::new(owner, name);
        let index = self.find_record(store, key.name, &self.find_entries(store, key))?;
        Some(export_entry(store, self.records[index].offset))
    }

    fn list_records_after(&self, version: u64) -> impl Iterator<Item = &Record> + use<'_> {
        let start = self.records.partition_point(|record| record.version <= version);
        self.records[start..].iter().filter(|record| !record.is_replaced)
    }

    /// Appends the entries after `version` to `buffer`, up to `max_bytes`. Returns
    /// the version up to which the receiver then has all entries.
    pub fn pack_from(
        &self,
        store: &Store,
        mut version: u64,
        max_bytes: usize,
        buffer: &mut Vec<u8>,
    ) -> u64 {
        for record in self.list_records_after(version) {
            if buffer.len() + record.size_bytes as usize > max_bytes {
                break;
            }
            export_entry(store, record.offset).write(|bytes| buffer.extend_from_slice(bytes));
            version = record.version;
        }
        version
    }

    /// Like [`pack_from`](Self::pack_from), for a collective that has room for `free_bytes` more. A
    /// Get fetches a key that is left out, but would return a stale value without fetching. So
    /// entries that replace earlier ones are always included.
    pub fn select_from(
        &self,
        mut version: u64,
        free_bytes: &mut usize,
        selection: &mut Selection,
    ) -> u64 {
        let (records, mut is_full) = (self.list_records_after(version), false);
        selection.reserve(records.size_hint().1.unwrap_or(0));
        for record in records {
            let size_bytes = record.size_bytes as usize;
            is_full |= size_bytes > *free_bytes;
            if !is_full {
                version = record.version;
            }
            if !is_full || record.is_replacement {
                selection.add(record.offset, size_bytes);
                *free_bytes = free_bytes.saturating_sub(size_bytes);
            }
        }
        version
    }
}
