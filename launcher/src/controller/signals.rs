//! What the launcher does with the signals that it receives.

use std::time::Duration;

use wireup_protocol::host::ProcExit;

use super::{JobController, Phase, RESPONSE_TIMEOUT, SignalAction, Timer, failures::Failure};
use crate::{
    channel::NodeCommand,
    format::{format_signal, to_shell_status},
};

impl JobController<'_> {
    pub(super) fn handle_signal(&mut self, action: SignalAction) {
        match action {
            SignalAction::Terminate(signal) => self.handle_termination_signal(signal),
            SignalAction::Forward(signal) => self.outputs.broadcast(NodeCommand::SignalAll(signal)),
            SignalAction::Suspend => {
                self.outputs.broadcast(NodeCommand::Suspend);
                self.suspending_nodes = Some(self.state.running_nodes().collect());
                self.set_timer(Timer::Suspend, RESPONSE_TIMEOUT);
            }
            SignalAction::Resume => {
                self.suspending_nodes = None;
                self.outputs.broadcast(NodeCommand::Resume);
            }
        }
    }

    fn handle_termination_signal(&mut self, signal: i32) {
        let mut grace_period = self.plan.grace_period;
        // Programs such as timeout(1) send SIGTERM twice; only a user repeats SIGINT.
        if signal == libc::SIGINT && matches!(self.phase, Phase::Terminating | Phase::Finishing) {
            grace_period = Duration::ZERO;
            self.finish_job(grace_period);
        }
        self.terminate_job(Failure {
            exit_status: to_shell_status(ProcExit::Signal(signal)),
            message: format!("the job was terminated by {}", format_signal(signal)),
        });
        self.set_timer(Timer::ForceExit, grace_period + RESPONSE_TIMEOUT);
    }
}
