//! The PMIx server of a resource manager: the implementation of `PMIx_server_*`.
//!
//! | Module | Purpose |
//! |---|---|
//! | `options` | The administrator's settings, and the path of the executable. |
//! | `registration` | Parses the arguments of `PMIx_server_register_nspace`. |
//! | `namespace`, `table` | One namespace; all of them, and which agent serves each. |
//! | `agent` | One agent, and the upcalls for its ranks. |
//! | `client_listener` | The socket for ranks whose agent is not known when they are forked. |
//! | `cross_namespace` | Collectives between namespaces that have different agents. |
//! | `fence_queues` | Runs those collectives between nodes, with one outcome after a timeout. |
//! | `process_sets`, `inventory` | What the resource manager defines for the ranks to query. |
//! | `tool_backend` | Performs the requests of tools. |
//! | `sanitize` | Checks the arguments of upcalls. |
//! | `spawn` | Starts an agent as the job's user. |
//! | `child_process` | Observes the ranks that are children of this process. |
//! | `signal_pipe` | Signals the agent without its process ID. |
//! | `upcall_quota` | Limits the upcalls that a job can leave pending. |
//! | `slurm` | The workarounds for Slurm. |
//! | `logging` | Log output under `WIREUP_LOG`. |

mod agent;
mod child_process;
mod client_listener;
mod cross_namespace;
mod fence_queues;
mod inventory;
mod logging;
mod namespace;
mod options;
mod process_sets;
mod registration;
mod sanitize;
mod signal_pipe;
mod slurm;
mod spawn;
mod table;
mod tool_backend;
mod upcall_quota;

use std::{
    collections::HashMap,
    io,
    os::unix::net::{UnixListener, UnixStream},
    sync::Arc,
    time::Duration,
};

use arc_swap::ArcSwap;
use bytes::Bytes;
use parking_lot::Mutex;
use wireup_protocol::{
    client::Event,
    service::{CredentialOwner, ServiceResponse},
    tool::{Channels, Output, URI_PREFIX},
    upcall::{Upcall, UpcallKind},
};
use wireup_types::{Info, Proc, ProcId, Range, Rank, Status, keys};

use agent::AgentSettings;
use client_listener::ClientListener;
use cross_namespace::CrossNamespace;
pub use logging::init_logging;
use namespace::Namespace;
pub use options::Options;
pub use registration::{NamespaceRegistration, decode_map, encode_map, parse_registration};
pub use slurm::HostKind;
use table::NamespaceTable;
use tool_backend::ServerBackend;
use upcall_quota::UpcallQuota;

use crate::{
    rank_variables,
    tools::{ToolCredentials, ToolServer},
};

/// Marks the event of a `notify_event` upcall, which the agents of its source have delivered already.
const RELAYED_EVENT_KEY: &str = "wireup.relayed";

type Result<T = ()> = std::result::Result<T, Status>;

/// Receives the result of an asynchronous call, on any thread.
pub type Callback<T> = Box<dyn FnOnce(Result<T>) + Send>;

/// A rank that the resource manager has registered.
#[derive(Clone, Debug)]
pub struct ClientInfo {
    /// The rank's name.
    pub proc: Proc,
    /// The opaque pointer that the resource manager passed to `PMIx_server_register_client`.
    pub server_object: usize,
}

/// A uid and a gid.
pub type User = (u32, u32);

/// The upcalls into the resource manager. No method may block, or call the [`Server`] before it
/// returns.
pub trait ResourceManager: Send + Sync + 'static {
    /// Reports that `client` has called `PMIx_Init`.
    fn notify_connected(&self, client: ClientInfo, callback: Callback<()>);
    /// Reports that `client` has called `PMIx_Finalize`.
    fn notify_finalized(&self, client: ClientInfo, callback: Callback<()>);
    /// Requests the termination of `targets` on behalf of `client`.
    fn abort(&self, client: ClientInfo, status: i32, message: String, targets: Vec<Proc>);
    /// Gathers the `data` of every node of `procs`, concatenated in any order.
    fn start_fence(
        &self,
        procs: Vec<Proc>,
        timeout: Option<Duration>,
        data: Vec<u8>,
        callback: Callback<Vec<u8>>,
    );
    /// Runs `task` later, on the thread that runs all such tasks.
    fn defer(&self, task: Box<dyn FnOnce() + Send>);
    /// Makes the node of `proc` call [`Server::export_modex`], and discards the returned data.
    fn request_direct_modex(&self, proc: Proc, callback: Callback<()>);
    /// Whether the resource manager issues and validates credentials.
    fn issues_credentials(&self) -> bool;
    /// Issues a credential for `proc`.
    fn get_credential(&self, proc: Proc, callback: Callback<Vec<u8>>);
    /// Returns the owner of a `credential` that `proc` has received.
    fn validate_credential(
        &self,
        proc: Proc,
        credential: Vec<u8>,
        callback: Callback<CredentialOwner>,
    );
    /// Assigns a name to a tool, or refuses it.
    fn connect_tool(&self, credentials: ToolCredentials, callback: Callback<Proc>);
    /// Requests that the output of `procs` be passed to [`Server::deliver`].
    fn pull_output(&self, procs: Vec<Proc>, channels: Channels, callback: Callback<()>);
    /// Lists the calls of ranks that the resource manager handles.
    fn list_upcalls(&self) -> Vec<UpcallKind>;
    /// Performs a call of the rank or tool `caller`.
    fn start_upcall(&self, caller: Proc, upcall: Upcall, callback: Callback<ServiceResponse>);
    /// Writes a line for the job's user.
    fn write_log(&self, line: &str);
}

/// Environment variables with their values.
pub type Variables = Vec<(String, String)>;

/// The PMIx server of one node.
pub struct Server {
    namespaces: NamespaceTable,
    settings: Arc<AgentSettings>,
    tool_server: ToolServer,
    client_listener: ClientListener,
    /// By namespace, the variables from `PMIx_server_setup_local_support`.
    variables: ArcSwap<HashMap<Arc<str>, Variables>>,
    /// The values by which a rank finds this server.
    identity: [Info; 3],
    /// The values from `PMIx_server_register_resources`.
    resources: Mutex<Vec<Info>>,
}

impl Server {
    /// Starts a server called `name`, whose agents use the `log_filter` from [`init_logging`]. If
    /// `host_accepts_clients` is true, the resource manager accepts the clients' connections on
    /// [`Self::client_listener`].
    pub fn start(
        name: Proc,
        options: Options,
        manager: Arc<dyn ResourceManager>,
        log_filter: Option<String>,
        host_accepts_clients: bool,
    ) -> io::Result<Self> {
        let namespaces = NamespaceTable::default();
        let backend = ServerBackend {
            manager: manager.clone(),
            namespaces: namespaces.clone(),
            upcall_quota: UpcallQuota::default(),
        };
        let other_namespaces = Arc::new(CrossNamespace::new(namespaces.clone(), manager.clone()));
        let (process_sets, inventory) = Default::default();
        let identity = [
            Info::new(keys::SERVER_URI, format!("{URI_PREFIX}{}", name.namespace)),
            Info::new(keys::SERVER_NSPACE, &*name.namespace),
            Info::new(keys::SERVER_RANK, name.rank),
        ];
        Ok(Self {
            client_listener: ClientListener::bind(namespaces.clone(), host_accepts_clients)?,
            tool_server: ToolServer::open(name, backend)?,
            namespaces,
            settings: Arc::new(AgentSettings {
                manager,
                options,
                log_filter,
                process_sets,
                inventory,
                other_namespaces,
            }),
            identity,
            variables: ArcSwap::default(),
            resources: Mutex::default(),
        })
    }

    /// The socket whose connections the resource manager must pass to [`Self::forward_connection`].
    pub fn client_listener(&self) -> Option<&UnixListener> {
        self.client_listener.is_accepted_by_host().then_some(&self.client_listener.socket)
    }

    /// Passes a client's connection to its agent, once its `ConnectRequest` has arrived.
    pub fn forward_connection(&self, socket: UnixStream) -> io::Result<()> {
        self.client_listener.forward_connection(socket)
    }

    /// Registers a namespace that has `local_size` ranks on this node.
    pub fn register_namespace(&self, name: &str, local_size: u32, info: &[Info]) -> Result {
        let mut registration = parse_registration(name, local_size, info)?;
        registration.add_defaults(&self.resources.lock());
        registration.add_defaults(&self.identity);
        let namespace =
            Namespace::new(registration, local_size).map_err(|_| Status::ERR_OUT_OF_RESOURCE)?;
        if self.settings.log_filter.is_some() && namespace.host_kind.discards_early_output() {
            logging::start_buffering();
        }
        tracing::info!(
            namespace = name,
            host_kind = ?namespace.host_kind,
            rank_count = namespace.size(),
            node_count = namespace.registration.hostnames.len(),
            "registered a namespace"
        );
        self.namespaces.insert(namespace, &self.settings)
    }

    /// Removes a namespace. If its agent serves no other, this waits for the agent to exit.
    pub fn deregister_namespace(&self, name: &str) -> Result {
        update_shared(&self.variables, |table| _ = table.remove(name));
        self.namespaces.remove(name)
    }

    /// Registers a local rank, which its agent serves as `user`. The namespace may be registered
    /// later.
    pub fn register_client(&self, client: ClientInfo, user: User) -> Result {
        self.namespaces.add_client(client, user, &self.settings)
    }

    /// Reports that a rank's process has exited.
    pub fn deregister_client(&self, proc: &Proc) -> Result {
        self.namespaces.remove_client(proc)
    }

    /// Sets job-level values for all namespaces that are registered later.
    pub fn register_resources(&self, info: &[Info]) {
        self.deregister_resources(info);
        self.resources.lock().extend_from_slice(info);
    }

    /// Removes the resources that have the keys of `info`.
    pub fn deregister_resources(&self, info: &[Info]) {
        self.resources.lock().retain(|resource| Info::find(info, &resource.key).is_none());
    }

    /// Keeps the network adapters that `info` lists for each node, for the ranks to query.
    pub fn deliver_inventory(&self, info: &[Info]) {
        self.settings.inventory.insert(info);
    }

    /// Defines a process set, and tells the local ranks of its members' namespaces.
    pub fn define_process_set(&self, name: &str, members: &[Proc]) {
        self.settings.process_sets.define(name, members.into());
        let info = vec![Info::new(keys::PSET_MEMBERS, members.to_vec())];
        self.announce_process_set(Status::PROCESS_SET_DEFINE, name, members, info);
    }

    /// Deletes a process set, and tells the local ranks of its members' namespaces.
    pub fn delete_process_set(&self, name: &str) -> Result {
        let members = self.settings.process_sets.delete(name)?;
        self.announce_process_set(Status::PROCESS_SET_DELETE, name, &members, Vec::new());
        Ok(())
    }

    fn announce_process_set(
        &self,
        code: Status,
        name: &str,
        members: &[Proc],
        mut info: Vec<Info>,
    ) {
        info.extend([Info::new(keys::PSET_NAME, name), Info::new(keys::EVENT_NON_DEFAULT, true)]);
        let event = Event::from_resource_manager(code, info);
        let mut targets: Vec<_> =
            members.iter().map(|proc| proc.with_rank(Rank::WILDCARD)).collect();
        targets.dedup();
        self.namespaces
            .list_agents()
            .iter()
            .for_each(|agent| agent.deliver_event(Some(&targets), &event));
    }

    /// Delivers an event of the resource manager to the local ranks in `range`, and to the tools of
    /// the user whose namespace it concerns.
    pub fn notify_clients(&self, range: Range, mut event: Event) -> Result {
        if matches!(range, Range::ResourceManager | Range::ProcLocal) {
            return Ok(());
        }
        let targets = list_event_targets(range, &event)?;
        let is_relayed =
            event.info.extract_if(.., |info| info.key == RELAYED_EVENT_KEY).count() > 0;
        let source = self.namespaces.find(&event.source.namespace).ok().filter(|_| is_relayed);
        let affected = Info::find(&event.info, keys::EVENT_AFFECTED_PROC)
            .and_then(|value| value.procs().next());
        self.tool_server.send_event(&affected.unwrap_or(&event.source).namespace, &event);
        let origin = source.as_ref().and_then(|entry| entry.agent.get());
        for agent in self.namespaces.list_agents() {
            if origin.is_none_or(|(origin, _)| !Arc::ptr_eq(origin, &agent)) {
                agent.deliver_event(targets.as_deref(), &event);
            }
        }
        Ok(())
    }

    /// Adds to the environment of a namespace's ranks.
    pub fn add_variables(&self, namespace: &str, variables: &Variables) {
        update_shared(&self.variables, |table| {
            table.entry(namespace.into()).or_default().extend(variables.iter().cloned());
        });
    }

    /// Returns the variables that a rank needs. It may be called in the rank's forked process.
    pub fn setup_fork(&self, proc: &Proc) -> Result<Variables> {
        let entry = self.namespaces.find(&proc.namespace).ok();
        if let Some(entry) = &entry {
            entry.namespace.find_node(proc.rank).ok_or(Status::ERR_NOT_FOUND)?;
            entry.namespace.record_fork(proc.rank);
        }
        let agent_socket = entry.as_ref().and_then(|entry| entry.agent.get()?.0.socket());
        let socket = agent_socket.filter(|_| !self.client_listener.is_accepted_by_host());
        let socket = socket.unwrap_or(&self.client_listener.name);
        let mut variables = self.variables.load().get(&proc.namespace).cloned().unwrap_or_default();
        let identity = rank_variables(socket, &proc.namespace, proc.rank);
        variables.extend(identity.map(|(name, value)| (name.to_owned(), value)));
        Ok(variables)
    }

    /// Gets the values that a local rank has put for other nodes, once it has committed or exited.
    /// Under Slurm the call is a startup barrier request, and yields no data when the barrier
    /// completes.
    pub fn export_modex(&self, proc: &Proc, callback: Callback<Bytes>) -> Result {
        let entry = self.namespaces.find(&proc.namespace)?;
        let (agent, job) = entry.get_agent()?;
        agent.export_modex(ProcId { job, rank: proc.rank }, callback)
    }

    /// Copies a rank's output to the tools that have pulled it.
    pub fn deliver(&self, output: &Output) {
        self.tool_server.deliver(output);
    }

    /// Ends every namespace.
    pub fn close(&self) {
        self.namespaces.list_names().iter().for_each(|name| _ = self.namespaces.remove(name));
    }
}

/// Returns the processes in `range`, or `None` for all.
fn list_event_targets(range: Range, event: &Event) -> Result<Option<Vec<Proc>>> {
    Ok(match range {
        Range::Namespace => Some(vec![event.source.with_rank(Rank::WILDCARD)]),
        Range::Custom => {
            let procs = Info::find(&event.info, keys::EVENT_CUSTOM_RANGE);
            Some(procs.ok_or(Status::ERR_BAD_PARAM)?.procs().cloned().collect())
        }
        _ => None,
    })
}

fn update_shared<T: Clone>(shared: &ArcSwap<T>, edit: impl Fn(&mut T)) {
    shared.rcu(|old| {
        let mut new = T::clone(old);
        edit(&mut new);
        new
    });
}

/// Returns the name of this machine.
pub fn get_hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}
