use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicBool, Ordering},
};

use bytes::Bytes;
use wireup_protocol::store::{self, BLOCKS_PER_NODE, Block, Entry, Root, StoreKey};
use wireup_shm::{Arena, ArenaReader, PinTable};
use wireup_types::{Encoded, JobId, NodeId, ProcId, Rank};

use super::Store;

const NODE_COUNT: u32 = 8;

fn make_key(rank: u32, name: &str) -> StoreKey<'_> {
    StoreKey::new(ProcId { job: JobId(0), rank: Rank(rank) }, name)
}

/// Returns the store of node 0 in a job with one rank on each node, and a rank's mapping of it.
fn create_store() -> (Store, ArenaReader) {
    let arena = Arena::create("test").unwrap();
    let reader = ArenaReader::new(arena.share().unwrap()).unwrap();
    let mut store = Store::new(arena, 64 << 10, NODE_COUNT as usize).unwrap();
    store.add_namespace(JobId(0), &(0..NODE_COUNT).map(NodeId).collect()).unwrap();
    (store, reader)
}

/// Encodes a block in which each value of `size_bytes` repeats the low byte of `version`.
fn encode_block(rank: u32, names: &[&str], version: u64, size_bytes: usize) -> Bytes {
    let value = vec![version as u8; size_bytes];
    let entries = names.iter().map(|name| Entry {
        key: make_key(rank, name),
        version,
        value: Encoded(&value),
    });
    let entry_bytes = entries.clone().map(|entry| entry.size()).sum();
    let mut block = vec![0; Block::compute_size(names.len(), entry_bytes)];
    Block::write(NodeId(rank), block.len(), entries, |offset, bytes| {
        block[offset..][..bytes.len()].copy_from_slice(bytes);
    });
    block.into()
}

/// Publishes `version` of each other node's "key" as a block array. Each rank's value is one byte
/// longer than the previous rank's, and rank 1's has `size_bytes`.
fn publish_array(store: &mut Store, version: u64, size_bytes: usize) {
    const PADDING_BYTES: usize = 100;
    let block_bytes = encode_block(0, &["key"], version, size_bytes).len() + PADDING_BYTES;
    let extent = store.allocate_extent(block_bytes, NODE_COUNT as usize * block_bytes).unwrap();
    for rank in 0..NODE_COUNT {
        let value = vec![version as u8; size_bytes + rank as usize - 1];
        let entry = Entry { key: make_key(rank, "key"), version, value: Encoded(&value) };
        let start = ((NODE_COUNT - rank) % NODE_COUNT) as usize * block_bytes;
        Block::write(NodeId(rank), block_bytes, [entry].into_iter(), |offset, bytes| {
            extent.region.write(start + offset, bytes);
        });
    }
    store.publish_block_array(extent, block_bytes, 0..NODE_COUNT, NodeId(0)).unwrap();
}

fn reclaim(store: &mut Store, pins: &PinTable) {
    if store.try_begin_reclaim(1) {
        let mut offsets = Vec::new();
        pins.collect(&mut offsets);
        store.finish_reclaim(offsets);
    }
}

/// Whether the store has needed no more than the arena's first window of 4 MiB.
fn fits_first_window(reader: &ArenaReader) -> bool {
    reader.bytes(4 << 20, 1).is_none() && reader.bytes(12 << 20, 1).is_none()
}

#[test]
fn insert_keeps_every_key_when_the_index_grows() {
    let (mut store, reader) = create_store();
    let names: Vec<String> = (0..20_000).map(|number| format!("key {number}")).collect();
    for (number, name) in (0..).zip(&names) {
        let (key, value) = (make_key(number % 7, name), Encoded(name.as_bytes()));
        store.insert(&Entry { key, version: 1, value }).unwrap();
    }
    for (number, name) in (0..).zip(&names) {
        assert_eq!(store::find(&reader, &make_key(number % 7, name)).unwrap().0, name.as_bytes());
        assert!(store::find(&reader, &make_key(7, name)).is_none());
    }
}

#[test]
fn insert_entries_keeps_the_highest_version_in_any_order() {
    let ((mut store, reader), key) = (create_store(), make_key(1, "key"));
    let mut entries = Vec::new();
    for version in [2, 3, 1] {
        Entry { key, version, value: Encoded(&[version as u8]) }
            .write(|bytes| entries.extend(bytes));
    }
    store.insert_entries(&entries).unwrap();
    assert_eq!(store::find(&reader, &key).unwrap().0, [3]);
    assert!(store.insert_entries(&entries[..entries.len() - 1]).is_err());
}

#[test]
fn insert_blocks_adds_no_entry_to_the_index() {
    let (mut store, reader) = create_store();
    let names: Vec<String> = (0..5_000).map(|number| format!("key {number}")).collect();
    let names: Vec<&str> = names.iter().map(String::as_str).collect();
    for version in [1, 3, 2] {
        store.insert_blocks(&[encode_block(1, &names, version, 1)]).unwrap();
    }
    for name in names {
        assert_eq!(store::find(&reader, &make_key(1, name)).unwrap().0, [3]);
        assert!(store.find_local(&make_key(1, name)).is_none());
        assert!(store::find(&reader, &make_key(2, name)).is_none());
    }
    assert_eq!(Root::of(&reader).list_blocks().count(), 1);
}

#[test]
fn publish_block_array_shows_the_same_values_before_and_after_indexing() {
    let ((mut store, reader), pins) = (create_store(), PinTable::default());
    for version in 1..250 {
        publish_array(&mut store, version, 10_000);
        if version % 3 == 0 {
            store.index_block_array().unwrap();
        }
        reclaim(&mut store, &pins);
        assert!(store::find(&reader, &make_key(0, "key")).is_none());
        for rank in 1..NODE_COUNT {
            let expected = vec![version as u8; 10_000 + rank as usize - 1];
            assert!(store::find(&reader, &make_key(rank, "key")) == Some(Encoded(&expected)));
        }
        let entries = Root::of(&reader).list_entries();
        assert_eq!(entries.filter(|entry| entry.version == version).count(), 7);
        assert!(Root::of(&reader).list_entries().all(|entry| entry.key.name == b"key"));
    }
    assert!(fits_first_window(&reader));
}

#[test]
fn hide_namespace_does_not_reveal_a_replaced_value() {
    let ((mut store, reader), key) = (create_store(), make_key(1, "key"));
    store.insert(&Entry { key, version: 1, value: Encoded(&[1]) }).unwrap();
    store.insert_blocks(&[encode_block(1, &["key"], 2, 1)]).unwrap();
    assert_eq!(store::find(&reader, &key), Some(Encoded(&[2])));
    store.hide_namespace(JobId(0));
    assert_eq!(store::find(&reader, &key), None);
}

#[test]
fn insert_blocks_rejects_a_truncated_block_and_an_unknown_node() {
    let block = encode_block(1, &["key"], 1, 8);
    for block in [block.slice(..block.len() - 1), encode_block(1000, &["key"], 1, 8)] {
        assert!(create_store().0.insert_blocks(&[block]).is_err());
    }
}

#[test]
fn store_holds_the_newest_values_in_bounded_memory_for_any_sequence_of_blocks() {
    const NAMES: [&str; 5] = ["a", "b", "c", "d", "e"];
    let ((mut store, reader), pins) = (create_store(), PinTable::default());
    let (mut expected, mut seed) = (BTreeMap::new(), 1u64);
    let mut draw = |bound: u64| {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (seed >> 33) % bound
    };
    // About 100 MB pass through the store, of which at most 200 KB are current.
    for version in 1..=3_000 {
        let mut blocks = Vec::new();
        for rank in 1..NODE_COUNT {
            let names: Vec<_> = NAMES.into_iter().filter(|_| draw(5) < 2).collect();
            let size_bytes = draw(5_000) as usize;
            expected.extend(names.iter().map(|&name| ((rank, name), (version, size_bytes))));
            blocks.extend(
                (!names.is_empty()).then(|| encode_block(rank, &names, version, size_bytes)),
            );
        }
        store.insert_blocks(&blocks).unwrap();
        reclaim(&mut store, &pins);
        for (&(rank, name), &(version, size_bytes)) in &expected {
            let value = store::find(&reader, &make_key(rank, name)).unwrap();
            assert!(value.0 == vec![version as u8; size_bytes], "{name} of rank {rank}");
        }
    }
    assert!(Root::of(&reader).list_blocks().count() <= BLOCKS_PER_NODE * NODE_COUNT as usize);
    assert!(fits_first_window(&reader));
}

#[test]
fn read_keeps_its_value_while_memory_is_reused_around_it() {
    let ((mut store, reader), pins) = (create_store(), PinTable::default());
    store.insert_blocks(&[encode_block(1, &["key"], 1, 100_000)]).unwrap();
    // The reader is stopped inside its read for all these modexes.
    let check_value = |value: Encoded<'_>| {
        for version in 2..250 {
            store.insert_blocks(&[encode_block(1, &["key"], version, 100_000)]).unwrap();
            reclaim(&mut store, &pins);
        }
        value.0 == [1; 100_000]
    };
    assert_eq!(store::read(&reader, &pins, &make_key(1, "key"), check_value), Ok(Some(true)));
    assert!(fits_first_window(&reader));
}

#[test]
#[expect(clippy::disallowed_methods, reason = "the threads stand for ranks")]
fn read_returns_whole_values_in_version_order_while_the_agent_writes() {
    let ((mut store, reader), is_finished) = (create_store(), AtomicBool::new(false));
    let [pins, revoked_pins] = [(); 2].map(|()| PinTable::default());
    revoked_pins.revoke(&mut Vec::new());
    store.insert_blocks(&[encode_block(1, &["key"], 1, 20_000)]).unwrap();
    let read_until_finished = |pins| {
        let mut last_version = 0;
        while !is_finished.load(Ordering::Relaxed) {
            let get_version = |Encoded(bytes): Encoded<'_>| {
                std::thread::yield_now();
                assert!(bytes == [bytes[0]; 20_000]);
                bytes[0]
            };
            let version =
                store::read(&reader, pins, &make_key(1, "key"), get_version).unwrap().unwrap();
            assert!(version >= std::mem::replace(&mut last_version, version));
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| read_until_finished(&pins));
        scope.spawn(|| read_until_finished(&revoked_pins));
        for round in 0..4_000u64 {
            let other = (round % 7).to_string();
            let names = [other.as_str(), "key"];
            let version = 2 + round / 16;
            let block =
                encode_block(1, &names[..1 + usize::from(round % 16 == 0)], version, 20_000);
            match round % 32 {
                16 => publish_array(&mut store, version, 20_000),
                18 => store.index_block_array().unwrap(),
                _ => store.insert_blocks(&[block]).unwrap(),
            }
            reclaim(&mut store, &pins);
        }
        is_finished.store(true, Ordering::Relaxed);
    });
}

#[test]
fn sweep_frees_large_entries_that_blocks_with_other_keys_have_replaced() {
    const VALUE_BYTES: usize = 3 << 20;
    let (mut store, reader) = create_store();
    for rank in 1..NODE_COUNT {
        match rank % 2 {
            0 => store.insert_blocks(&[encode_block(rank, &["data", "size"], 1, VALUE_BYTES / 2)]),
            _ => store.insert(&Entry {
                key: make_key(rank, "data"),
                version: 1,
                value: Encoded(&[1; VALUE_BYTES]),
            }),
        }
        .unwrap();
        store.insert_blocks(&[encode_block(rank, &["data", "size", "other"], 2, 1)]).unwrap();
        assert!(
            store.used_bytes() < 3 * VALUE_BYTES,
            "{} bytes at rank {rank}",
            store.used_bytes()
        );
        assert_eq!(store::find(&reader, &make_key(rank, "data")), Some(Encoded(&[2])));
    }
}
