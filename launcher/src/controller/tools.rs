//! Executes the commands of tools, and collects the ranks' stacks for them and for `--timeout`.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::Duration,
};

use bytes::Bytes;
use wireup_protocol::{
    host::{AgentCommand, HostRequestId},
    tool::{ToolCommand, ToolMessage},
};
use wireup_types::{JobId, Members, NodeId, Proc, ProcId, Rank, Status, rank_list::ProcLocator};

use super::{
    ControllerOutput, JobController, Timer, debugging::DebugRequest, spawns::RequestOrigin,
};
use crate::{channel::NodeCommand, node::COLLECTION_TIMEOUT};

/// The stacks that have arrived, with equal ones merged.
#[derive(Default)]
pub struct StackCollection {
    awaited_nodes: BTreeSet<NodeId>,
    ranks_by_stack: BTreeMap<String, Vec<ProcId>>,
    tool_requests: Vec<HostRequestId>,
    /// The job's `--timeout` has expired, and its report follows the stacks.
    is_job_timed_out: bool,
}

/// A `PMIx_IOF_push` whose final status its tool has not polled.
pub struct InputPush {
    tool: Proc,
    awaited_nodes: BTreeSet<NodeId>,
    /// The result on the nodes that have answered.
    status: Status,
}

pub type InputPushes = HashMap<HostRequestId, InputPush>;

impl JobController<'_> {
    /// Records that the ranks of the first namespace wait for the tool `requester`.
    pub fn set_debugger(&mut self, requester: Proc) {
        let ranks = Members::from_iter([(JobId(0), 0..self.plan.placement.rank_count())]);
        let request = DebugRequest {
            requester,
            stopped: ranks.clone(),
            ranks,
            has_input: false,
            target: None,
        };
        self.spawns.debug_sessions().add_job(JobId(0), request);
    }

    pub(super) fn handle_tool_command(&mut self, request_id: HostRequestId, command: ToolCommand) {
        let status = match command {
            ToolCommand::QueryStacks => {
                return self.start_stack_collection().tool_requests.push(request_id);
            }
            ToolCommand::Spawn(request) if self.is_running() => {
                // The namespace inherits the exports of the job's first program.
                let caller = ProcId { job: JobId(0), rank: Rank(0) };
                let origin = RequestOrigin { node: None, request_id, caller };
                return self.spawns.push_request(origin, request);
            }
            ToolCommand::Spawn(_) => Status::ERR_JOB_CANCELED,
            ToolCommand::PushInput(tool, targets, chunk) => {
                self.push_input(request_id, tool, &targets, &chunk);
                let response = ToolMessage::InputQueued(request_id);
                return self.outputs.push(ControllerOutput::ToolResponse(request_id, response));
            }
            ToolCommand::PollInput(id) => self.poll_input(id),
            ToolCommand::Detach(tool) => {
                self.input_pushes.retain(|_, push| push.tool != tool);
                self.spawns.handle_tool_exit(tool);
                Status::SUCCESS
            }
            ToolCommand::Signal(targets, signal) => {
                self.outputs.broadcast(NodeCommand::Signal(targets, signal));
                Status::SUCCESS
            }
            ToolCommand::Notify(recipients, event) => {
                self.outputs.broadcast_to_agents(AgentCommand::DeliverEvent(recipients, event));
                Status::SUCCESS
            }
        };
        self.outputs.push(ControllerOutput::ToolResponse(request_id, ToolMessage::Done(status)));
    }

    fn push_input(&mut self, id: HostRequestId, tool: Proc, targets: &Members, chunk: &Bytes) {
        let mut nodes = BTreeSet::new();
        for (job, ranks) in targets.ranges() {
            let proc_map = self.state.proc_map(job).filter(|proc_map| ranks.end <= proc_map.size());
            nodes.extend(
                proc_map
                    .into_iter()
                    .flat_map(|map| map.split_by_node(ranks.clone()))
                    .map(|(node, _)| node),
            );
        }
        for &node in &nodes {
            self.outputs.send(node, NodeCommand::PushInput(id, targets.clone(), chunk.clone()));
        }
        let status = if nodes.is_empty() { Status::ERR_NOT_FOUND } else { Status::SUCCESS };
        self.input_pushes.insert(id, InputPush { tool, awaited_nodes: nodes, status });
    }

    pub(super) fn handle_input_pushed(
        &mut self,
        node: NodeId,
        id: HostRequestId,
        is_written: bool,
    ) {
        if let Some(InputPush { awaited_nodes, status, .. }) = self.input_pushes.get_mut(&id) {
            awaited_nodes.remove(&node);
            *status = if is_written { *status } else { Status::ERR_IOF_FAILURE };
        }
    }

    fn poll_input(&mut self, id: HostRequestId) -> Status {
        let Some(InputPush { awaited_nodes: nodes, status, .. }) = self.input_pushes.get(&id)
        else {
            return Status::ERR_NOT_FOUND;
        };
        if nodes.iter().any(|&node| self.state.is_running(node)) {
            return Status::ERR_WOULD_BLOCK;
        }
        let status = if nodes.is_empty() { *status } else { Status::ERR_UNREACH };
        self.input_pushes.remove(&id);
        status
    }

    pub(super) fn collect_stacks_before_timeout_report(&mut self) {
        self.start_stack_collection().is_job_timed_out = true;
    }

    /// Joins the collection that is in progress, if any: a process can have only one debugger.
    fn start_stack_collection(&mut self) -> &mut StackCollection {
        if self.stacks.is_none() {
            self.outputs.broadcast(NodeCommand::CollectStacks);
            self.set_timer(Timer::Stacks, COLLECTION_TIMEOUT + Duration::from_secs(5));
        }
        self.stacks.get_or_insert_with(|| StackCollection {
            awaited_nodes: self.state.running_nodes().collect(),
            ..StackCollection::default()
        })
    }

    pub(super) fn handle_stacks(&mut self, node: NodeId, stacks: Vec<(ProcId, String)>) {
        if let Some(collection) = &mut self.stacks
            && collection.awaited_nodes.remove(&node)
        {
            for (id, stack) in stacks {
                collection.ranks_by_stack.entry(stack).or_default().push(id);
            }
        }
    }

    pub(super) fn advance_stack_collection(&mut self) {
        let is_complete = |collection: &StackCollection| {
            !collection.awaited_nodes.iter().any(|&node| self.state.is_running(node))
        };
        if self.stacks.as_ref().is_some_and(is_complete) {
            self.finish_stack_collection();
        }
    }

    /// Reports the stacks, beginning with those that the fewest ranks share.
    pub(super) fn finish_stack_collection(&mut self) {
        let Some(mut collection) = self.stacks.take() else { return };
        let answered = BTreeSet::from_iter(collection.ranks_by_stack.values().flatten().copied());
        let missing = Vec::from_iter(self.state.live_ranks().filter(|id| !answered.contains(id)));
        collection.ranks_by_stack.insert("no stack: the host did not answer".into(), missing);
        let mut entries = Vec::from_iter(collection.ranks_by_stack);
        entries.retain(|(_, ranks)| !ranks.is_empty());
        entries.sort_by_key(|(_, ranks)| (ranks.len(), ranks.iter().min().copied()));
        let format_entry = |(stack, ranks): (String, Vec<ProcId>)| {
            format!(
                "stack of {}:\n  {}\n",
                self.state.format_ranks(ranks),
                stack.replace('\n', "\n  ")
            )
        };
        let report: String = entries.into_iter().map(format_entry).collect();
        for id in collection.tool_requests {
            self.outputs
                .push(ControllerOutput::ToolResponse(id, ToolMessage::Stacks(report.clone())));
        }
        if collection.is_job_timed_out && self.is_running() {
            self.outputs.print_message(&report);
            self.start_timeout_report();
        }
    }
}
