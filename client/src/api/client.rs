//! The `Client` type, and what it knows about its job without asking the agent.

use std::fmt;

use wireup_types::Proc;

use crate::{error::Result, runtime::Runtime};

/// A process's connection to its job. Clones share the connection, and any thread may use it.
///
/// A process has one at a time, and must [`finalize`](Self::finalize) it before it exits.
#[derive(Clone)]
pub struct Client {
    pub(super) runtime: Runtime,
}

impl Client {
    /// This process's namespace and rank.
    pub fn me(&self) -> &Proc {
        &self.runtime.me.proc
    }

    /// The number of ranks in this process's namespace.
    pub fn size(&self) -> u32 {
        self.runtime.me.job.proc_map.size()
    }

    /// Lists the processes of `namespace` on `hostname` (`PMIx_Resolve_peers`). The defaults are all
    /// namespaces and this host.
    pub fn resolve_peers(
        &self,
        hostname: Option<&str>,
        namespace: Option<&str>,
    ) -> Result<Vec<Proc>> {
        self.runtime.resolver().list_peers(hostname, namespace)
    }

    /// Lists the hosts of `namespace`, or of all namespaces (`PMIx_Resolve_nodes`).
    pub fn resolve_nodes(&self, namespace: Option<&str>) -> Result<Vec<String>> {
        self.runtime.resolver().list_hosts(namespace)
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Client").field(self.me()).finish()
    }
}
