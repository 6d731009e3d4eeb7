//! Decides which exits and aborts of ranks are failures.

use std::time::Duration;

use wireup_protocol::host::ProcExit;
use wireup_types::{JobId, Members, NodeId, ProcId, Status};

use super::{JobController, Timer, failures::Failure};
use crate::{
    channel::NodeCommand,
    format::{format_exit, to_shell_status},
};

/// How long the PMI ranks of a namespace may outlive a rank that never initialized. MPICH waits for
/// such a rank in shared memory, where no barrier can fail.
pub(super) const MISSING_PMI_RANK_GRACE: Duration = Duration::from_secs(3);

impl JobController<'_> {
    pub(super) fn handle_rank_exit(
        &mut self,
        node: NodeId,
        id: ProcId,
        exit: ProcExit,
        unfinalized: bool,
    ) {
        let namespace_status = match exit {
            ProcExit::Code(0) if unfinalized => Status::ERR_JOB_TERM_WO_SYNC,
            ProcExit::Code(0) => Status::SUCCESS,
            ProcExit::Code(_) => Status::ERR_JOB_NON_ZERO_TERM,
            ProcExit::Signal(_) => Status::ERR_JOB_ABORTED_BY_SIG,
        };
        self.state.mark_exited(node, id, namespace_status);
        self.timers.cancel(&Timer::ExitStatus(id));
        let is_deferred = self.plan.defers_exit_codes
            && self.is_running()
            && !unfinalized
            && !self.failures.is_reserved(id);
        if is_deferred && matches!(exit, ProcExit::Code(1..)) {
            *self.exit_status.get_or_insert(0) |= to_shell_status(exit);
        } else if exit != ProcExit::Code(0) {
            self.record_rank_failure(id, to_shell_status(exit), &format_exit(exit));
        } else if unfinalized || self.failures.is_reserved(id) {
            self.record_rank_failure(
                id,
                1,
                "exited without calling PMIx_Finalize (or MPI_Finalize)",
            );
        }
    }

    pub(super) fn check_pmi_ranks(&mut self, job: JobId) {
        if self.state.find_missing_pmi_rank(job).is_some() {
            self.set_timer(Timer::MissingPmiRank(job), MISSING_PMI_RANK_GRACE);
        }
    }

    pub(super) fn handle_abort(
        &mut self,
        id: ProcId,
        status: i32,
        message: &str,
        targets: Members,
    ) {
        let suffix = if message.is_empty() { String::new() } else { format!(": {message}") };
        // A status such as 256 must not be truncated to success.
        let exit_status = if status != 0 && status as u8 == 0 { 1 } else { status as u8 };
        let description = format!("called PMIx_Abort with status {status}{suffix}");
        self.record_rank_failure(id, exit_status, &description);
        self.failures.ignore_ranks(&targets);
        if self.plan.keep_going {
            self.outputs.broadcast(NodeCommand::Signal(targets, libc::SIGKILL));
        }
    }

    /// `description` is a predicate whose subject is the rank.
    pub(super) fn record_rank_failure(&mut self, id: ProcId, exit_status: u8, description: &str) {
        if self.is_running() || self.failures.is_reserved(id) {
            let message = format!("{} {description}", self.state.format_ranks([id]));
            self.failures.push_rank_failure(id, Failure { exit_status, message });
        }
    }
}
