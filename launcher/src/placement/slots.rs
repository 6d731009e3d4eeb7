//! Assigns one program's ranks to the slots of one host list, and numbers them.

use std::{collections::HashMap, iter};

use super::{HostCapacity, MapBy, Mapping, PlacementError, RankBy};
use crate::hosts::Host;

/// The slots of one machine, summed over its entries in a host list.
pub struct HostSlots {
    machine: usize,
    slot_count: u32,
    /// How many ranks it has received, which may exceed `slot_count`.
    rank_count: u32,
    /// The most ranks that it accepts.
    max_count: u32,
    may_oversubscribe: bool,
    capacity: HostCapacity,
}

/// Sums the entries of `hosts` by machine, unless `mapping` follows their order. `machines` yields
/// the machine of each entry, and `capacities` is indexed by machine, or empty.
pub fn merge_host_slots(
    hosts: &[Host],
    machines: &mut impl Iterator<Item = usize>,
    mapping: Mapping,
    capacities: &[HostCapacity],
) -> Vec<HostSlots> {
    let mut merged = Vec::new();
    let mut index_by_machine = HashMap::new();
    for (host, machine) in iter::zip(hosts, machines) {
        if mapping.by.follows_list_order() {
            index_by_machine.clear();
        }
        let capacity = capacities.get(machine).copied();
        let index = *index_by_machine.entry(machine).or_insert_with(|| {
            merged.push(HostSlots {
                machine,
                slot_count: 0,
                rank_count: 0,
                max_count: 0,
                may_oversubscribe: true,
                capacity: capacity.unwrap_or(HostCapacity::UNKNOWN),
            });
            merged.len() - 1
        });
        let slots = &mut merged[index];
        let entry_slots = match mapping.by {
            MapBy::Sequence => 1,
            MapBy::Cycle => mapping.ranks_per_node.unwrap_or(host.slots),
            _ => host.slots,
        };
        slots.slot_count = slots.slot_count.saturating_add(entry_slots);
        slots.max_count = slots.max_count.saturating_add(host.max_slots.unwrap_or(u32::MAX));
        slots.may_oversubscribe &= host.may_oversubscribe;
    }
    for slots in &mut merged {
        if mapping.counts_cpus_as_slots && !mapping.by.follows_list_order() {
            // As in Open MPI, a host that is listed several times has a slot for each entry.
            let is_unstated = slots.may_oversubscribe && is_listed_once(hosts, slots.slot_count);
            if let Some(capacity) = capacities.get(slots.machine).filter(|_| is_unstated) {
                slots.slot_count = if mapping.counts_threads_as_slots {
                    capacity.thread_count
                } else {
                    capacity.core_count
                };
            }
            slots.may_oversubscribe = false;
        }
        slots.may_oversubscribe |= mapping.oversubscribe;
        slots.slot_count = slots.slot_count.min(slots.max_count);
    }
    merged
}

/// Returns whether a machine whose entries state no slots, and sum to `slot_count`, has one entry.
fn is_listed_once(hosts: &[Host], slot_count: u32) -> bool {
    slot_count == 1 || hosts.len() == 1
}

impl HostSlots {
    /// Returns the machine and its number of slots.
    pub fn get_machine_slots(&self) -> (usize, u32) {
        (self.machine, self.slot_count)
    }

    fn count_free_slots(&self) -> u32 {
        self.slot_count.saturating_sub(self.rank_count)
    }

    /// Returns how many more ranks it accepts, with oversubscription if that is allowed.
    fn count_acceptable(&self) -> u32 {
        let limit = if self.may_oversubscribe { self.max_count } else { self.slot_count };
        limit.saturating_sub(self.rank_count)
    }

    /// Returns how many more ranks get CPUs or a GPU of their own.
    fn count_free_capacity(&self) -> u32 {
        self.capacity.rank_count.saturating_sub(self.rank_count)
    }

    /// Returns the limit that `-N` or `ppr` sets on each program's ranks.
    fn get_rank_limit(&self, mapping: Mapping) -> Option<u32> {
        let by_objects =
            mapping.ranks_per_object.map(|count| count.saturating_mul(self.capacity.object_count));
        mapping.ranks_per_node.into_iter().chain(by_objects).min()
    }
}

/// Assigns `rank_count` ranks, at most `max_ranks`, to `hosts`. Returns the machine of each rank.
pub fn assign_ranks(
    hosts: &mut [HostSlots],
    rank_count: Option<u32>,
    mapping: Mapping,
    max_ranks: u32,
) -> Result<Vec<usize>, PlacementError> {
    let sum_hosts =
        |count: &dyn Fn(&HostSlots) -> u32| hosts.iter().map(count).fold(0, u32::saturating_add);
    let has_limit = mapping.ranks_per_node.or(mapping.ranks_per_object).is_some();
    let total_limit =
        has_limit.then(|| sum_hosts(&|host| host.get_rank_limit(mapping).unwrap_or(0)));
    let count_default =
        |host: &HostSlots| match mapping.fills_capacity && !mapping.by.follows_list_order() {
            true => host.count_free_capacity().min(host.count_acceptable()),
            // Hydra gives every program all slots.
            false if mapping.by == MapBy::Cycle => host.slot_count,
            false => host.count_free_slots(),
        };
    let rank_count = rank_count.or(total_limit).unwrap_or_else(|| sum_hosts(&count_default).max(1));
    if rank_count > max_ranks {
        return Err(PlacementError::TooManyRanks);
    }
    if mapping.by.follows_list_order() {
        return assign_in_list_order(hosts, rank_count, mapping.by == MapBy::Cycle);
    }
    if let Some(capacity) = total_limit.filter(|&capacity| rank_count > capacity) {
        let host_count = hosts.len();
        return Err(PlacementError::RanksPerNodeExceeded { rank_count, capacity, host_count });
    }
    let counts = distribute_ranks(hosts, rank_count, mapping)?;
    Ok(number_ranks(hosts, &counts, mapping))
}

/// Fills the entries one by one. If `repeats`, the list starts again when all are full.
fn assign_in_list_order(
    hosts: &mut [HostSlots],
    rank_count: u32,
    repeats: bool,
) -> Result<Vec<usize>, PlacementError> {
    let mut machine_by_rank = Vec::with_capacity(rank_count as usize);
    // Each pass raises every entry's limit by its slots. Earlier programs have filled some passes.
    for pass in 1_u32.. {
        for host in &mut *hosts {
            let limit = host.slot_count.saturating_mul(pass).min(host.max_count);
            let unassigned_count = rank_count - machine_by_rank.len() as u32;
            let batch_len = limit.saturating_sub(host.rank_count).min(unassigned_count);
            machine_by_rank.extend(iter::repeat_n(host.machine, batch_len as usize));
            host.rank_count += batch_len;
        }
        let slot_count = machine_by_rank.len() as u32;
        if slot_count == rank_count {
            break;
        } else if !repeats {
            return Err(PlacementError::ListTooShort { rank_count, entry_count: slot_count });
        } else if hosts.iter().all(|host| host.rank_count >= host.max_count) {
            return Err(PlacementError::MaxSlotsExceeded { rank_count, slot_count });
        }
    }
    Ok(machine_by_rank)
}

/// Returns how many of `rank_count` ranks each of `hosts` receives.
fn distribute_ranks(
    hosts: &mut [HostSlots],
    rank_count: u32,
    mapping: Mapping,
) -> Result<Vec<u32>, PlacementError> {
    let mut counts = vec![0; hosts.len()];
    let mut unassigned_count = rank_count;
    // Each pass lifts a restriction. A host that receives more ranks than its capacity decides
    // itself whether they may share CPUs.
    for (within_slots, within_capacity) in
        [(true, true), (false, true), (true, false), (false, false)]
    {
        let is_first_pass = within_slots && within_capacity;
        let mut open_hosts = Vec::from_iter(0..hosts.len());
        open_hosts.sort_by_key(|&index| match within_slots {
            true => 0,
            false => hosts[index].rank_count.saturating_sub(hosts[index].slot_count),
        });
        while unassigned_count > 0 && !open_hosts.is_empty() {
            open_hosts.retain(|&index| {
                let host = &mut hosts[index];
                let rank_limit = host.get_rank_limit(mapping);
                let limits = [
                    Some(host.count_acceptable()),
                    rank_limit.map(|limit| limit - counts[index]),
                    (within_slots && rank_limit.is_none()).then(|| host.count_free_slots()),
                    (within_capacity && mapping.prefers_capacity)
                        .then(|| host.count_free_capacity()),
                    match mapping.by {
                        MapBy::Slot if is_first_pass => None,
                        MapBy::Span if is_first_pass => Some(host.capacity.object_count),
                        _ => Some(1),
                    },
                ];
                let batch_len = limits.into_iter().flatten().fold(unassigned_count, u32::min);
                host.rank_count += batch_len;
                counts[index] += batch_len;
                unassigned_count -= batch_len;
                batch_len > 0
            });
        }
    }
    let slot_count = rank_count - unassigned_count;
    match unassigned_count {
        0 => Ok(counts),
        _ if mapping.oversubscribe => {
            Err(PlacementError::MaxSlotsExceeded { rank_count, slot_count })
        }
        _ => Err(PlacementError::NotEnoughSlots { rank_count, slot_count }),
    }
}

/// Returns the machine of each rank, given the number of ranks on each of `hosts`.
fn number_ranks(hosts: &[HostSlots], counts: &[u32], mapping: Mapping) -> Vec<usize> {
    // The ranks are numbered round by round, and within a round host by host.
    let get_round = |host: &HostSlots, index: u32| match (mapping.rank_by, mapping.ranks_per_object)
    {
        (RankBy::Slot | RankBy::Fill, _) => 0,
        (RankBy::Node, _) => index,
        (RankBy::Span, Some(block_len)) => index % block_len,
        (RankBy::Span, None) => index / host.capacity.object_count,
    };
    let mut ranks: Vec<_> = iter::zip(hosts, counts)
        .flat_map(|(host, &count)| {
            (0..count).map(move |index| (get_round(host, index), host.machine))
        })
        .collect();
    ranks.sort_by_key(|&(round, _)| round);
    ranks.into_iter().map(|(_, machine)| machine).collect()
}
