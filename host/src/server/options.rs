//! The settings that the administrator gives in the resource manager's environment.

use std::{
    error::Error,
    path::{Path, PathBuf},
    time::Duration,
};

use wireup_sys::install_paths::find_executable_for_library;
use wireup_types::{LinkSettings, Secret};

use crate::network_options::NetworkOptions;

/// How a [`Server`](super::Server) starts its agents.
#[derive(Debug)]
pub struct Options {
    pub(super) executable: PathBuf,
    /// Each namespace replaces the secret.
    pub(super) links: LinkSettings,
    /// The value of `WIREUP_NODE_TIMEOUT`.
    pub(super) node_timeout: Option<Duration>,
}

impl Options {
    /// Reads the environment, and finds the executable that belongs to the file `library`.
    pub fn new(library: &Path) -> Result<Self, Box<dyn Error>> {
        let secret = Secret::generate()?;
        let network = NetworkOptions::read_environment()?;
        let node_timeout = network.node_timeout;
        let links = network.into_link_settings(secret, false);
        Ok(Self { executable: find_executable_for_library(library)?, links, node_timeout })
    }
}
