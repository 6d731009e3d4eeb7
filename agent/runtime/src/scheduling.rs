//! Decides how the agent and its ranks wait, so that they do not compete for cores.

use std::{fs, time::Duration};

use wireup_protocol::host::AgentConfig;
use wireup_shm::SpinWait;

/// How long an agent that is not needed polls before it sleeps.
const IDLE_POLL_DURATION: Duration = Duration::from_micros(30);

#[derive(Debug)]
pub(crate) struct WaitPolicy {
    has_peers: bool,
    /// The agent has a core of its own, and has not prefaulted its pages yet.
    may_prefault: bool,
    /// The job fills the node, and a resource manager may put its processes in separate cgroups.
    is_full_managed_node: bool,
}

impl WaitPolicy {
    pub fn new(config: &AgentConfig) -> Self {
        let cpu_count = rustix::thread::sched_getaffinity(None).map_or(1, |cpus| cpus.count());
        let has_peers = config.hostnames.len() > 1;
        let is_full = config.processes_on_machine >= cpu_count;
        Self {
            has_peers,
            may_prefault: config.processes_on_machine <= cpu_count + 1,
            is_full_managed_node: config.under_resource_manager && has_peers && is_full,
        }
    }

    /// Prepares this process's memory for modexes. A job that does not use PMIx is spared the delay.
    pub fn prepare_memory(&mut self) {
        /// Once it has freed a block of this size, glibc keeps twice as much free heap. It would
        /// otherwise return the pages of each modex's messages, and fault them in again for the next.
        const HEAP_RETENTION_BYTES: usize = 1 << 20;

        drop(std::hint::black_box(Vec::<u8>::with_capacity(HEAP_RETENTION_BYTES)));
        if std::mem::take(&mut self.may_prefault) {
            wireup_shm::prefault_pages();
        }
    }

    pub fn has_peers(&self) -> bool {
        self.has_peers
    }

    /// Starts a wait for work. Ranks that are starting, or that synchronize in shared memory, gain
    /// nothing from an agent that competes for their cores.
    pub fn start_wait(&self, expects_requests: bool, are_ranks_starting: bool) -> SpinWait {
        if (self.has_peers || expects_requests) && !are_ranks_starting {
            SpinWait::new(false)
        } else {
            SpinWait::with_yield_duration(IDLE_POLL_DURATION)
        }
    }

    /// Returns whether the rank with this `pid` must wait without yielding, and if so stops the agent
    /// from yielding too. A yield does not reach another scheduling group, so on a full node each
    /// process would delay the other. A `pid` of zero is in another PID namespace.
    pub fn disable_yielding_for(&self, pid: i32) -> bool {
        let is_disabled =
            self.is_full_managed_node && (pid == 0 || is_in_other_scheduling_group(pid));
        if is_disabled {
            SpinWait::never_yield();
        }
        is_disabled
    }
}

fn is_in_other_scheduling_group(pid: i32) -> bool {
    let read = |process: &str, file| fs::read(format!("/proc/{process}/{file}")).ok();
    ["cgroup", "autogroup"]
        .into_iter()
        .any(|file| read(&pid.to_string(), file) != read("self", file))
}
