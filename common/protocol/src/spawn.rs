//! The request to start a namespace.

use bstr::BString;
use serde::{Deserialize, Serialize};
use wireup_types::{Proc, Rank, keys};

/// Returns the key under which the PMI parent of `namespace` publishes its preput pairs. The value is
/// removed when that namespace expires.
pub fn format_preput_key(namespace: &str) -> String {
    format!("wireup.pmi.{namespace}")
}

/// The directives of `PMIx_Spawn` that a launcher supports.
pub const SPAWN_DIRECTIVES: &[&str] = &[
    keys::HOST,
    keys::HOSTFILE,
    keys::PREFIX,
    keys::WDIR,
    keys::PSET_NAME,
    keys::SET_ENVAR,
    keys::NOTIFY_COMPLETION,
    keys::PARENT_ID,
    keys::FWD_STDIN,
    keys::FWD_STDOUT,
    keys::FWD_STDERR,
    keys::MAPBY,
    keys::BINDTO,
    keys::TIMEOUT,
    keys::DEBUGGER_DAEMONS,
    keys::COSPAWN_APP,
    keys::DEBUG_TARGET,
    keys::DEBUG_DAEMONS_PER_NODE,
    keys::DEBUG_DAEMONS_PER_PROC,
    keys::DEBUG_STOP_IN_INIT,
    keys::DEBUG_STOP_IN_APP,
];

/// A namespace to start.
#[derive(Debug, Serialize, Deserialize)]
pub struct SpawnRequest {
    /// The applications, in rank order.
    pub apps: Vec<SpawnApp>,
    /// The new namespace's `PMIX_PARENT_ID`.
    pub parent: Proc,
    /// Whether the caller receives `PMIX_EVENT_JOB_END` when all the new ranks have terminated.
    pub notify: bool,
    /// `PMIX_MAPBY`, in the syntax of `--map-by`.
    pub map_by: Option<String>,
    /// `PMIX_BINDTO`, in the syntax of `--bind-to`.
    pub bind_to: Option<String>,
    /// The rank, or the wildcard for all ranks, whose standard input a tool writes.
    pub input_rank: Option<Rank>,
}

impl SpawnRequest {
    /// Returns the description of the debugger's daemons, if the namespace has no other ranks. It is
    /// then the same in all applications.
    pub fn find_separate_daemons(&self) -> Option<&DebuggerDaemons> {
        let are_all_daemons = self.apps.iter().all(|app| app.daemons.is_some());
        self.apps.first()?.daemons.as_ref().filter(|_| are_all_daemons)
    }

    /// Whether the namespace has both a debugger's daemons and the ranks that they debug.
    pub fn is_cospawn(&self) -> bool {
        self.find_separate_daemons().is_none() && self.apps.iter().any(|app| app.daemons.is_some())
    }
}

/// How a debugger's daemons relate to the ranks that they debug.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct DebuggerDaemons {
    /// `PMIX_DEBUG_TARGET`. The daemons run only on its nodes. In a cospawn it is `None`, and the target
    /// is the other applications of the spawn.
    pub target: Option<Proc>,
    /// The number of daemons, if that follows from the placement of the target.
    pub count: Option<DaemonCount>,
}

/// The number of daemons on a node that has ranks of their target.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum DaemonCount {
    /// `PMIX_DEBUG_DAEMONS_PER_NODE`.
    PerNode(u16),
    /// `PMIX_DEBUG_DAEMONS_PER_PROC`.
    PerRank(u16),
}

/// Where a rank waits for `PMIX_DEBUGGER_RELEASE`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StopPoint {
    /// In `PMIx_Init`.
    Init,
    /// Where the application chooses, such as in `MPI_Init`.
    Application,
}

impl StopPoint {
    /// All stop points.
    pub const ALL: [Self; 2] = [Self::Init, Self::Application];

    /// Returns the directive that requests the stop, which is also the key that the rank reads.
    pub fn key(self) -> &'static str {
        match self {
            Self::Init => keys::DEBUG_STOP_IN_INIT,
            Self::Application => keys::DEBUG_STOP_IN_APP,
        }
    }
}

/// One application of a [`SpawnRequest`].
#[derive(Debug, Serialize, Deserialize)]
pub struct SpawnApp {
    /// The executable and its arguments.
    pub argv: Vec<BString>,
    /// The names and values of environment variables to set.
    pub environment: Vec<(BString, BString)>,
    /// The working directory, as an absolute path.
    pub directory: BString,
    /// Colon-separated directories that are searched for the executable before those of `PATH`.
    pub search_path: Option<BString>,
    /// The number of ranks to start, or zero if that follows from the mapping.
    pub rank_count: u32,
    /// A host list in the syntax of `--host`. `None` allows any of the job's hosts.
    pub hosts: Option<String>,
    /// The absolute path of a host file on the launcher's host, which applies if `hosts` is `None`.
    pub host_file: Option<BString>,
    /// The name of the process set that the application's ranks form.
    pub process_set: Option<String>,
    /// Where the application's ranks wait for a debugger.
    pub stop_point: Option<StopPoint>,
    /// Present if the application's ranks are a debugger's daemons.
    pub daemons: Option<DebuggerDaemons>,
}
