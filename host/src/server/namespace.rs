//! A namespace that the resource manager has registered.

use std::{
    io,
    os::unix::process::parent_id,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    time::Instant,
};

use rustix::process::Pid;
use wireup_shm::Shared;
use wireup_types::{NodeId, Rank};

use super::{registration::NamespaceRegistration, slurm::HostKind};

/// `PMIX_LOCAL_RANK` is a 16-bit number.
const MAX_LOCAL_RANKS: usize = 1 << 16;

pub(super) struct Namespace {
    pub name: Arc<str>,
    pub registration: NamespaceRegistration,
    pub registered_at: Instant,
    pub host_kind: HostKind,
    /// The number of its ranks on this node, according to the resource manager.
    pub local_size: u32,
    host_pid: u32,
    /// By local rank, the pid of the host's child process that is this rank, or 0. A forked child
    /// writes its own.
    pids: Shared<[AtomicU32; MAX_LOCAL_RANKS]>,
}

impl Namespace {
    pub fn new(registration: NamespaceRegistration, local_size: u32) -> io::Result<Self> {
        let name: Arc<str> = registration.job.namespace.as_str().into();
        Ok(Self {
            host_kind: HostKind::from_namespace(&name),
            name,
            registration,
            registered_at: Instant::now(),
            local_size,
            host_pid: std::process::id(),
            pids: Shared::create("wireup-pids")?.0,
        })
    }

    pub fn size(&self) -> u32 {
        self.registration.job.proc_map.size()
    }

    pub fn has_one_node(&self) -> bool {
        self.registration.hostnames.len() == 1
    }

    /// Returns the node of `rank`, if that is a valid rank.
    pub fn find_node(&self, rank: Rank) -> Option<NodeId> {
        self.get_pid_slot(rank).and(self.registration.job.proc_map.node_of(rank))
    }

    fn get_pid_slot(&self, rank: Rank) -> Option<&AtomicU32> {
        self.pids.get(self.registration.job.proc_map.local_rank(rank)? as usize)
    }

    pub fn find_pid(&self, rank: Rank) -> Option<Pid> {
        Pid::from_raw(self.get_pid_slot(rank)?.load(Ordering::Relaxed) as i32)
    }

    pub fn set_pid(&self, rank: Rank, pid: u32) {
        self.get_pid_slot(rank).inspect(|slot| slot.store(pid, Ordering::Relaxed));
    }

    /// Records this process as `rank`, if it is a child that the host has forked. Takes no lock.
    pub fn record_fork(&self, rank: Rank) {
        if parent_id() == self.host_pid {
            self.set_pid(rank, std::process::id());
        }
    }
}
