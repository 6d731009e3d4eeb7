//! Stores the node of each rank, by which a search finds the blocks that may hold the rank's values.

use std::sync::atomic::Ordering;

use wireup_protocol::store::{NodeMap, NodeMaps, Root, RootWord, TaggedOffset};
use wireup_types::{JobId, ProcMap};

use super::{IS_MAPPED, heap::Heap};
use crate::error::Result;

const NODE_BYTES: usize = size_of::<u32>();

/// Adds the map of `job`, whose ID must be greater than all earlier ones.
pub(super) fn add_node_map(heap: &mut Heap, job: JobId, map: &ProcMap) -> Result<()> {
    let offset = heap.allocate(compute_size(map.size()))?;
    for (node, ranks) in map.split_by_node(0..map.size()) {
        let start = offset + u64::from(ranks.start) * NODE_BYTES as u64;
        heap.arena().write(start, &node.0.to_le_bytes().repeat(ranks.len()));
    }
    while !get_maps(heap).try_push(job, map.size(), offset) {
        retain_node_maps(heap, |_| true)?;
    }
    Ok(())
}

/// Hides all values of the ranks of `job` at once, so that no search finds an older one while they
/// are being removed.
pub(super) fn clear_node_map(heap: &mut Heap, job: JobId) {
    if let Some(NodeMap { array, rank_count, .. }) = get_maps(heap).find(job)
        && let offset @ 1.. = array.swap(0, Ordering::Release)
    {
        heap.retire((offset, compute_size(rank_count)));
    }
}

/// Replaces the table with one that is not full. The maps that do not satisfy `predicate` are left out,
/// and must have been cleared.
pub(super) fn retain_node_maps(heap: &mut Heap, predicate: impl Fn(JobId) -> bool) -> Result<()> {
    let reader = heap.reader().clone();
    let root = Root::of(&reader);
    let old_words = root.get_table(RootWord::NodeMaps).expect(IS_MAPPED);
    let maps = Vec::from_iter(NodeMaps::new(old_words).iter().filter(|map| predicate(map.job)));
    let word_count = NodeMaps::count_words(maps.len() + 1);
    let offset = heap.allocate_table(word_count)?;
    let table = NodeMaps::new(heap.get_table(offset, word_count));
    for NodeMap { job, rank_count, array } in maps {
        table.try_push(job, rank_count, array.load(Ordering::Relaxed));
    }
    let pointer = root.get_word(RootWord::NodeMaps);
    if let Some(old) = TaggedOffset::load(pointer) {
        heap.retire((old.offset(), size_of_val(old_words)));
    }
    TaggedOffset::to_table(offset, word_count).store(pointer);
    Ok(())
}

fn get_maps(heap: &Heap) -> NodeMaps<'_> {
    NodeMaps::new(heap.root().get_table(RootWord::NodeMaps).expect(IS_MAPPED))
}

fn compute_size(rank_count: u32) -> usize {
    rank_count.max(1) as usize * NODE_BYTES
}
