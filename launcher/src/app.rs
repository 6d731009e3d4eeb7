//! What the user requests for the programs of a job.

use std::{ffi::OsString, path::PathBuf};

use serde::{Deserialize, Serialize};
use wireup_topology::BindingPolicy;

/// One program of a job.
#[derive(Clone, Debug, Default)]
pub struct AppContext {
    /// The program's name and arguments.
    pub argv: Vec<OsString>,
    /// Environment variables that override the inherited ones.
    pub exports: Vec<(OsString, OsString)>,
    /// The working directory; the launcher's if `None`.
    pub directory: Option<PathBuf>,
    /// Colon-separated directories that are searched for the program before those of `PATH`.
    pub search_path: Option<OsString>,
    /// The process set that the program's ranks form.
    pub process_set: Option<String>,
}

/// How each node binds its ranks.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Binding {
    /// `None` if no rank is bound, so that no node loads its topology.
    pub policy: Option<BindingPolicy>,
    /// A node that cannot load its topology leaves its ranks unbound.
    pub is_optional: bool,
    /// Each rank's CPUs are printed.
    pub report: bool,
}
