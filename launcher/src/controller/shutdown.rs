//! The phases in which a job ends: terminating its ranks, finishing its nodes, and disconnecting them.

use std::time::Duration;

use tracing::info;
use wireup_protocol::host::ProcExit;

use super::{ControllerOutput, JobController, Phase, RESPONSE_TIMEOUT, Timer, failures::Failure};
use crate::{
    channel::{CLOSE_TIMEOUT, NodeCommand},
    error::SystemError,
    format::to_shell_status,
};

/// The exit status after `--timeout`, as under `mpirun`.
const TIMEOUT_EXIT_STATUS: u8 = libc::ETIMEDOUT as u8;
/// How long the ranks' children, such as `tee`, may continue to write after the last rank exits.
pub(super) const OUTPUT_DRAIN_TIMEOUT: Duration = Duration::from_millis(250);

impl JobController<'_> {
    pub(super) fn handle_output_failure(&mut self, error: &std::io::Error) {
        self.terminate_job(match error.kind() {
            // As in `wireup run ... | head`, which must end silently.
            std::io::ErrorKind::BrokenPipe => Failure {
                exit_status: to_shell_status(ProcExit::Signal(libc::SIGPIPE)),
                message: String::new(),
            },
            _ => Failure {
                exit_status: 1,
                message: SystemError::new("write the job's output", error).to_string(),
            },
        });
    }

    pub(super) fn terminate_with_timeout_report(&mut self) {
        if let Phase::ReportingTimeout(report) = &self.phase {
            let message = report.format(self.plan.timeout.unwrap_or_default(), &self.state);
            self.terminate_job(Failure { exit_status: TIMEOUT_EXIT_STATUS, message });
        }
    }

    /// Sends SIGTERM to the ranks, unless the job is already ending.
    pub(super) fn terminate_job(&mut self, failure: Failure) {
        let is_active = matches!(self.phase, Phase::Running | Phase::ReportingTimeout(_));
        if is_active || self.exit_status.is_none() {
            self.exit_status.get_or_insert(failure.exit_status);
            self.exit_message = failure.message;
        }
        if is_active {
            info!(elapsed = ?self.get_elapsed_time(), "terminating the ranks");
            self.outputs.broadcast(NodeCommand::Terminate);
            self.enter_phase(Phase::Terminating, self.plan.grace_period);
        }
    }

    /// Finishes a job that has no live rank, unless more may start or a failure is pending.
    pub(super) fn finish_if_idle(&mut self) {
        match self.phase {
            Phase::Running
                if !self.state.has_starting_ranks()
                    && self.failures.is_empty()
                    && self.spawns.is_idle() =>
            {
                self.finish_job(OUTPUT_DRAIN_TIMEOUT);
            }
            // A wrapper script exits at once, but the program under it keeps its grace period.
            Phase::Terminating => {
                let deadline = self.timers.get_deadline(&Timer::Phase).unwrap_or(self.now);
                self.finish_job(deadline.saturating_duration_since(self.now));
            }
            _ => {}
        }
    }

    /// Tells the nodes to exit, and to kill the processes that remain after `drain_timeout`.
    pub(super) fn finish_job(&mut self, drain_timeout: Duration) {
        info!(elapsed = ?self.get_elapsed_time(), "the job has ended; shutting down the nodes");
        self.outputs.broadcast(NodeCommand::Finish(drain_timeout));
        self.enter_phase(Phase::Finishing, drain_timeout + self.get_exit_timeout());
        self.set_timer(Timer::DisconnectOptionalNodes, RESPONSE_TIMEOUT);
    }

    /// A host without ranks has no output to wait for. It may relay that of later hosts, however.
    pub(super) fn disconnect_optional_nodes(&mut self) {
        let nodes = Vec::from_iter(self.state.open_nodes());
        let optional = nodes.iter().rev().take_while(|&&node| !self.state.is_required(node));
        optional.for_each(|&node| self.outputs.send(node, NodeCommand::Disconnect));
        if nodes.iter().any(|&node| !self.state.is_required(node)) {
            self.set_timer(Timer::DisconnectOptionalNodes, RESPONSE_TIMEOUT);
        }
    }

    /// How long a finishing job waits for an unresponsive node. A job that has succeeded must not
    /// lose its last output to a stall.
    pub(super) fn get_exit_timeout(&self) -> Duration {
        if self.exit_status.is_none() { self.plan.loss_timeout } else { self.plan.node_timeout }
    }

    pub(super) fn handle_phase_timeout(&mut self) {
        match self.phase {
            Phase::Running | Phase::Aborted => {}
            Phase::ReportingTimeout(_) => self.terminate_with_timeout_report(),
            Phase::Terminating => self.finish_job(Duration::ZERO),
            // The nodes may be waiting for credits, which a slow reader withholds.
            Phase::Finishing if !self.outputs.is_console_idle() => {
                self.enter_phase(Phase::Finishing, RESPONSE_TIMEOUT);
            }
            Phase::Finishing => {
                self.outputs.print_message("timed out waiting for the last output of some hosts");
                self.exit_status.get_or_insert(1);
                self.disconnect_nodes();
            }
            Phase::Disconnecting if self.are_nodes_closed => self.phase = Phase::Aborted,
            Phase::Disconnecting => self.disconnect_nodes(),
        }
    }

    pub(super) fn disconnect_nodes(&mut self) {
        self.outputs.push(ControllerOutput::DisconnectAll);
        self.enter_phase(Phase::Disconnecting, CLOSE_TIMEOUT);
    }

    pub(super) fn enter_phase(&mut self, phase: Phase, timeout: Duration) {
        self.phase = phase;
        self.set_timer(Timer::Phase, timeout);
    }
}
