//! Plays the life of a rank's process: `PMIx_Init`, computing between calls, and exit or kill.

use std::time::Duration;

use rand::RngExt;
use wireup_agent_core::{ClientId, Input};
use wireup_protocol::{
    client::{AgentMessage, ClientRequest},
    host::{AgentCommand, ProcExit},
};
use wireup_types::{NodeId, ProcId};

use super::{Event, NodeState, Simulation};
use crate::job::{
    random::draw_duration,
    rank::{Rank, RankContext},
    scenario::Ending,
    script::Step,
};

/// How long a rank waits for an invitation. It declines one that comes later.
const INVITATION_TIMEOUT: Duration = Duration::from_secs(3);
/// The time that a message takes through shared memory.
const PIPE_LATENCY: Duration = Duration::from_micros(1);

pub(super) struct Process {
    rank: Rank,
    /// Present between `PMIx_Init` and `PMIx_Finalize`.
    client: Option<ClientId>,
    init_count: u32,
    /// The messages that wait for its next `PMIx_Init`.
    backlog: Vec<AgentMessage>,
    /// An [`Event::NextCall`] is scheduled.
    is_computing: bool,
    /// It has calls left to make or in flight.
    is_active: bool,
    has_exited: bool,
}

impl Process {
    pub fn new(id: ProcId) -> Self {
        let (client, init_count, backlog, is_computing, has_exited) = Default::default();
        Self {
            rank: Rank::new(id),
            client,
            init_count,
            backlog,
            is_computing,
            is_active: true,
            has_exited,
        }
    }

    pub fn is_active(&self) -> bool {
        self.is_active
    }

    pub fn has_exited(&self) -> bool {
        self.has_exited
    }

    /// Whether it is blocked in a PMIx call, or in waiting for its non-blocking calls before it exits.
    pub fn is_waiting(&self, script: &[Step]) -> bool {
        let is_done =
            self.rank.find_next_step(script) == script.len() && self.rank.has_pending_calls();
        let is_in_call =
            self.rank.is_blocked(script) && self.rank.find_awaited_invitation().is_none();
        self.is_active
            && self.client.is_some()
            && (is_in_call || is_done && !self.rank.is_blocked(script))
    }
}

impl Simulation<'_> {
    fn get_node_of(&self, index: usize) -> NodeId {
        self.scenario.ranks[index].node
    }

    pub(super) fn describe_active_ranks(&self) -> String {
        let active = self.processes.iter().filter(|process| process.is_active);
        active.map(|process| format!("\n{:?}", process.rank)).collect()
    }

    pub(super) fn deactivate(&mut self, index: usize) {
        self.active_count -= usize::from(std::mem::take(&mut self.processes[index].is_active));
    }

    pub(super) fn schedule_next_call(&mut self, index: usize) {
        let process = &mut self.processes[index];
        if !process.is_active
            || process.is_computing
            || process.rank.is_blocked(&self.scenario.script)
        {
            return;
        }
        process.is_computing = true;
        let max_micros = match self.rng.random_ratio(1, 60) {
            true => 4_000_000,
            false => self.scenario.max_compute_time.as_micros() as u64,
        };
        let delay = draw_duration(&mut self.rng, &[max_micros]);
        self.queue.schedule_after(delay, (self.get_node_of(index), Event::NextCall(index)));
    }

    pub(super) fn make_next_call(&mut self, index: usize) -> Result<(), String> {
        let (scenario, node) = (self.scenario, self.get_node_of(index));
        let process = &mut self.processes[index];
        process.is_computing = false;
        if !process.is_active || process.rank.is_blocked(&scenario.script) {
            return Ok(());
        } else if process.client.is_none() {
            return self.initialize(index);
        }
        let step = process.rank.find_next_step(&scenario.script);
        match scenario.ranks[index].ending {
            Ending::ExitsBefore(last_step) if step >= last_step => return self.exit_process(index),
            Ending::KilledAt(last_step, delay) if step >= last_step => {
                self.queue.schedule_after(delay, (node, Event::Kill(index)));
            }
            _ => {}
        }
        if step < scenario.script.len() {
            self.record_call_timeout(scenario.script[step].timeout);
            self.run_rank(index, |rank, context| rank.start_step(context, step))?;
            if self.processes[index].rank.find_awaited_invitation() == Some(step) {
                self.queue.schedule_after(
                    INVITATION_TIMEOUT,
                    (node, Event::InvitationTimeout(index, step)),
                );
            }
        } else if !self.processes[index].rank.has_pending_calls() {
            match scenario.ranks[index].ending {
                Ending::Lingers => self.deactivate(index),
                Ending::KilledAt(..) => {}
                Ending::Exits | Ending::ExitsBefore(_) => return self.exit_process(index),
            }
        }
        Ok(())
    }

    fn initialize(&mut self, index: usize) -> Result<(), String> {
        let node = self.get_node_of(index);
        let agent = &mut self.nodes[node.0 as usize].agent;
        let client = agent
            .find_client_by_id(self.scenario.ranks[index].id)
            .ok_or("a rank is not registered")?;
        agent.check_connection(client).map_err(|error| error.to_string())?;
        agent.connect_client(client, 1);
        let process = &mut self.processes[index];
        process.client = Some(client);
        process.init_count += 1;
        for message in std::mem::take(&mut process.backlog) {
            self.send_to_rank(index, message);
        }
        self.schedule_next_call(index);
        self.perform_outputs(node)
    }

    /// Lets a rank act, and passes its requests to the agent.
    fn run_rank(
        &mut self,
        index: usize,
        action: impl FnOnce(&mut Rank, &mut RankContext<'_, '_>) -> Result<(), String>,
    ) -> Result<(), String> {
        let (node, mut requests) = (self.get_node_of(index), Vec::new());
        let mut context = RankContext {
            script: &self.scenario.script,
            store: self.nodes[node.0 as usize].agent.store(),
            history: &mut self.history,
            requests: &mut requests,
        };
        action(&mut self.processes[index].rank, &mut context)?;
        requests.into_iter().try_for_each(|request| self.send_request(index, request))?;
        self.schedule_next_call(index);
        Ok(())
    }

    pub(super) fn send_request(
        &mut self,
        index: usize,
        request: ClientRequest,
    ) -> Result<(), String> {
        let process = &mut self.processes[index];
        let client = process.client.ok_or("a rank calls before PMIx_Init")?;
        if matches!(request, ClientRequest::Finalize(..)) {
            process.client = None;
        }
        self.dispatch(self.get_node_of(index), Input::ClientRequest(client, request, 1))
    }

    pub(super) fn send_to_rank(&mut self, index: usize, message: AgentMessage) {
        let (node, process) = (self.get_node_of(index), &mut self.processes[index]);
        match process.client {
            Some(_) => {
                let event = Event::ClientMessage(index, process.init_count, message);
                self.queue.schedule_after(PIPE_LATENCY, (node, event));
            }
            None => process.backlog.push(message),
        }
    }

    pub(super) fn deliver_to_rank(
        &mut self,
        index: usize,
        init_count: u32,
        message: AgentMessage,
    ) -> Result<(), String> {
        let process = &self.processes[index];
        if process.client.is_none() || process.init_count != init_count {
            return Ok(());
        }
        self.run_rank(index, |rank, context| rank.handle_message(context, message))
    }

    pub(super) fn expire_invitation(&mut self, index: usize, step: usize) -> Result<(), String> {
        let rank = &mut self.processes[index].rank;
        if rank.find_awaited_invitation() == Some(step) {
            rank.stop_awaiting_invitation(step);
            self.schedule_next_call(index);
        }
        Ok(())
    }

    pub(super) fn stop_lingering(&mut self, index: usize) -> Result<(), String> {
        if self.processes[index].has_exited { Ok(()) } else { self.exit_process(index) }
    }

    fn exit_process(&mut self, index: usize) -> Result<(), String> {
        self.history.record_disconnect(self.scenario.ranks[index].id, false);
        let request = self.processes[index].rank.finalize();
        self.send_request(index, request)?;
        self.report_exit(index, ProcExit::Code(0));
        Ok(())
    }

    pub(super) fn kill_process(&mut self, index: usize) -> Result<(), String> {
        if self.processes[index].has_exited {
            return Ok(());
        }
        // A resource manager reveals no exit status, so only an initialized rank is seen to fail.
        let has_status = !self.scenario.under_resource_manager;
        let has_failed = has_status || self.processes[index].client.is_some();
        self.history.record_disconnect(self.scenario.ranks[index].id, has_failed);
        self.report_exit(index, if has_status { ProcExit::Signal(9) } else { ProcExit::Code(0) });
        match self.processes[index].client.take() {
            Some(client) => self.dispatch(self.get_node_of(index), Input::ClientClosed(client)),
            None => Ok(()),
        }
    }

    /// The host reports the exit after a delay, which a wrapper script can make long. A resource
    /// manager then ends the agent if the node has no other rank.
    fn report_exit(&mut self, index: usize, exit: ProcExit) {
        self.processes[index].has_exited = true;
        self.deactivate(index);
        let node = self.get_node_of(index);
        let command = AgentCommand::ProcExited(self.scenario.ranks[index].id, exit);
        let delay = draw_duration(&mut self.rng, &[10, 10, 1_000, 1_000, 1_200_000]);
        self.queue.schedule_after(delay, (node, Event::Input(Input::HostCommand(command))));
        let mut local_indexes = self.nodes[node.0 as usize].process_indexes.iter();
        if self.scenario.under_resource_manager
            && local_indexes.all(|&index| self.processes[index].has_exited)
        {
            let input = match self.scenario.agents_leave_early {
                true => Input::HostCommand(AgentCommand::ExitAfterHandover),
                false => Input::HostCommand(AgentCommand::ExitWithJob),
            };
            let delay = delay.min(Duration::from_millis(500));
            self.queue.schedule_after(delay, (node, Event::Input(input)));
        }
    }

    pub(super) fn release_lingering_ranks(&mut self) -> Result<(), String> {
        for index in 0..self.processes.len() {
            let is_running =
                self.nodes[self.get_node_of(index).0 as usize].state() == NodeState::Running;
            if is_running && !self.processes[index].has_exited {
                self.history.check_all_events_received(self.scenario.ranks[index].id);
                self.exit_process(index)?;
            }
        }
        Ok(())
    }
}
