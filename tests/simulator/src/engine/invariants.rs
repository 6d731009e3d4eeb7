//! The invariants, one small checker each.

use std::collections::BTreeMap;

use wireup_collectives::{BulkLayout, EngineTypes, Outcome};
use wireup_types::NodeId;

use super::{
    Call, RunReport, Scenario,
    simulation::{Completion, SimTypes},
};

/// Checks a finished run against every invariant.
pub(super) fn check_all(scenario: &Scenario, run: &RunReport) -> Result<(), String> {
    check_termination(scenario, run)?;
    check_agreement(run)?;
    check_uniformity(run)?;
    check_unique_timestamps(run)?;
    for (&(operation, round), completions) in &run.completions {
        for (&node, completion) in survivors(run, completions) {
            check_validity(scenario, run, (operation, round), completion)?;
            check_blocks(scenario, operation, node, completion)?;
        }
    }
    check_nothing_retained(run)
}

fn survives(run: &RunReport, node: NodeId) -> bool {
    !run.crashed[node.0 as usize]
}

fn survivors<'a>(
    run: &RunReport,
    completions: &'a BTreeMap<NodeId, Completion>,
) -> impl Iterator<Item = (&'a NodeId, &'a Completion)> {
    completions.iter().filter(|(node, _)| survives(run, **node))
}

/// A survivor ends every round that it opened, and opens every round if it has members.
fn check_termination(scenario: &Scenario, run: &RunReport) -> Result<(), String> {
    let last_rounds = scenario.operations.iter().enumerate().flat_map(|(index, operation)| {
        let calls = operation.team.nodes().iter().zip(&operation.calls);
        calls
            .filter(|(_, call)| !matches!(call, Call::Empty))
            .map(move |(&node, _)| ((index, operation.rounds - 1), node))
    });
    for (round, node) in run.opened.iter().copied().chain(last_rounds) {
        let ended =
            run.completions.get(&round).is_some_and(|completions| completions.contains_key(&node));
        require!(ended || !survives(run, node), "{node:?} hangs in or before {round:?}");
    }
    Ok(())
}

fn check_agreement(run: &RunReport) -> Result<(), String> {
    for (round, completions) in &run.completions {
        let mut outcomes =
            survivors(run, completions).map(|(node, completion)| (node, &completion.outcome));
        let Some((first, a)) = outcomes.next() else { continue };
        for (node, b) in outcomes {
            let same =
                (a.timestamp, &a.lost, &a.annotations) == (b.timestamp, &b.lost, &b.annotations);
            require!(same, "{round:?}: {first:?} has {a:?} but {node:?} has {b:?}");
        }
    }
    Ok(())
}

/// An outcome that must be uniform has the same first decision on the nodes that crash afterwards.
fn check_uniformity(run: &RunReport) -> Result<(), String> {
    for (round, completions) in &run.completions {
        let outcomes = || completions.values().map(|completion| &completion.outcome);
        let is_uniform =
            |outcome: &&Outcome<_>| outcome.annotations.iter().any(SimTypes::requires_uniformity);
        let Some(a) = outcomes().find(is_uniform) else { continue };
        for b in outcomes() {
            let is_equal = (a.timestamp, &a.annotations) == (b.timestamp, &b.annotations);
            require!(is_equal, "{round:?} must be uniform, but has {a:?} and {b:?}");
        }
    }
    Ok(())
}

fn check_unique_timestamps(run: &RunReport) -> Result<(), String> {
    let mut rounds = BTreeMap::new();
    for (round, completions) in &run.completions {
        for completion in completions.values() {
            let other = *rounds.entry(completion.outcome.timestamp).or_insert(round);
            require!(other == round, "{round:?} and {other:?} share a timestamp");
        }
    }
    Ok(())
}

/// Only crashed nodes are reported lost, the vote of every other node for this round counts, and a
/// vote is late only if the operation has a deadline.
fn check_validity(
    scenario: &Scenario,
    run: &RunReport,
    round: (usize, u32),
    completion: &Completion,
) -> Result<(), String> {
    let (operation, outcome) = (&scenario.operations[round.0], &completion.outcome);
    require!(
        outcome.lost.iter().all(|&node| !survives(run, node)),
        "{outcome:?} reports a live node as lost"
    );
    require!(
        outcome.annotations.iter().all(|annotation| annotation.1 == round.1),
        "{round:?} has {outcome:?}"
    );
    for node in operation.team.nodes() {
        let voted =
            outcome.annotations.binary_search_by_key(node, |annotation| annotation.0).is_ok();
        require!(voted || outcome.lost.contains(node), "{outcome:?} omits the vote of {node:?}");
    }
    let deadline =
        operation.calls.iter().any(|call| matches!(call, Call::Arrives { deadline: Some(_), .. }));
    require!(
        deadline || outcome.annotations.iter().all(|annotation| !annotation.2),
        "{outcome:?} has no deadline"
    );
    Ok(())
}

/// Each node holds every survivor's block once, whole.
fn check_blocks(
    scenario: &Scenario,
    operation: usize,
    me: NodeId,
    completion: &Completion,
) -> Result<(), String> {
    let operation = &scenario.operations[operation];
    let size_of = |node: NodeId| operation.call(node).size();
    let Outcome { lost, blocks, bulk_layout, .. } = &completion.outcome;
    let padded_bytes = match bulk_layout {
        Some(BulkLayout::Padded(block_bytes)) => Some(*block_bytes),
        _ => None,
    };
    let mut in_bulk = Vec::new();
    if let Some(region) = &completion.region {
        require!(region.is_filled(0..region.len), "{me:?} ended with {region:?}");
        let ends = region.starts.keys().skip(1).copied().chain([region.len]);
        for ((&start, &owner), end) in region.starts.iter().zip(ends) {
            let expected_bytes = padded_bytes.unwrap_or(0).max(size_of(owner));
            require!(end - start == expected_bytes, "{me:?} has a torn block in {region:?}");
            in_bulk.push(owner);
        }
        if let Some(block_bytes) = padded_bytes {
            let mut expected = operation.team.nodes().to_vec();
            expected.retain(|node| !lost.contains(node));
            expected.sort_by_key(|node| me.0.wrapping_sub(node.0));
            let is_array = in_bulk == expected && region.len == expected.len() * block_bytes;
            require!(is_array, "{me:?} has no array of all survivors' blocks in {region:?}");
        }
        in_bulk.sort_unstable();
        require!(in_bulk.is_sorted_by(|a, b| a < b), "{me:?} has a block twice in {region:?}");
    }
    let others = operation.team.nodes().iter().filter(|&&node| node != me && !lost.contains(&node));
    let by_tree =
        others.filter(|node| in_bulk.binary_search(node).is_err()).map(|&node| size_of(node));
    let (mut expected, mut held) =
        (by_tree.filter(|&size| size > 0), blocks.iter().map(|block| block.len()));
    // The block of a node that was lost may have come too.
    let is_complete = if lost.is_empty() {
        expected.eq(held)
    } else {
        expected.all(|size| held.any(|len| len == size))
    };
    require!(is_complete, "{me:?} lacks data: {completion:?}");
    Ok(())
}

/// When no event is left, survivors retain nothing.
fn check_nothing_retained(run: &RunReport) -> Result<(), String> {
    for (node, &retained) in (0..).map(NodeId).zip(&run.retained) {
        require!(retained == 0 || !survives(run, node), "{node:?} still keeps {retained} entries");
    }
    Ok(())
}
