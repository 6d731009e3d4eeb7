//! The registered namespaces, and the agent that serves each.
//!
//! The namespaces of one user that run only on this node share an agent, so that their ranks can
//! fence, connect and form groups with each other. Any other namespace has an agent of its own, and
//! reaches the others through [`cross_namespace`](super::cross_namespace).

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use wireup_types::{JobId, NodeId, Status};

use super::{
    ClientInfo, Result, User,
    agent::{AgentSettings, HostedAgent},
    namespace::Namespace,
    registration::NamespaceRegistration,
    update_shared,
};

pub(super) struct Entry {
    pub namespace: Arc<Namespace>,
    /// Set when the namespace's user becomes known, with the namespace's ID in that agent.
    pub agent: OnceLock<(Arc<HostedAgent>, JobId)>,
}

impl Entry {
    pub fn get_agent(&self) -> Result<(&Arc<HostedAgent>, JobId)> {
        self.agent.get().map(|(agent, job)| (agent, *job)).ok_or(Status::ERR_NOT_FOUND)
    }
}

/// Clones share the table.
#[derive(Clone, Default)]
pub(super) struct NamespaceTable {
    /// Read without a lock, because a forked child could find the lock permanently held.
    by_name: Arc<ArcSwap<HashMap<Arc<str>, Arc<Entry>>>>,
    /// Held while a namespace is added, attached to an agent or removed. It contains the clients
    /// that were registered before their namespace.
    early_clients: Arc<Mutex<Vec<(ClientInfo, User)>>>,
}

impl NamespaceTable {
    pub fn find(&self, name: &str) -> Result<Arc<Entry>> {
        self.by_name.load().get(name).cloned().ok_or(Status::ERR_NOT_FOUND)
    }

    /// Lists each agent once.
    pub fn list_agents(&self) -> Vec<Arc<HostedAgent>> {
        let table = self.by_name.load();
        let agents = table.values().filter_map(|entry| Some(entry.agent.get()?.0.clone()));
        let mut agents: Vec<_> = agents.collect();
        agents.sort_by(|agent, other| {
            agent.name().cmp(other.name()).then(Arc::as_ptr(agent).cmp(&Arc::as_ptr(other)))
        });
        agents.dedup_by(|agent, other| Arc::ptr_eq(agent, other));
        agents
    }

    pub fn list_agents_of(&self, uid: u32) -> Vec<Arc<HostedAgent>> {
        self.list_agents().into_iter().filter(|agent| agent.is_owned_by(uid)).collect()
    }

    pub fn list_names(&self) -> Vec<Arc<str>> {
        self.by_name.load().keys().cloned().collect()
    }

    /// Adds `namespace`, or replaces its description. That cannot change once it has an agent.
    pub fn insert(&self, namespace: Namespace, settings: &Arc<AgentSettings>) -> Result {
        let (name, mut early_clients) = (namespace.name.clone(), self.early_clients.lock());
        if let Some(entry) = self.find(&name).ok().filter(|entry| entry.agent.get().is_some()) {
            let [old, new] = [&*entry.namespace, &namespace].map(|namespace| {
                let NamespaceRegistration { job, hostnames, .. } = &namespace.registration;
                (&job.proc_map, &job.app_starts, &job.info, hostnames)
            });
            return if old == new { Ok(()) } else { Err(Status::ERR_EXISTS) };
        }
        let entry = Arc::new(Entry { namespace: Arc::new(namespace), agent: OnceLock::new() });
        update_shared(&self.by_name, |table| _ = table.insert(name.clone(), entry.clone()));
        let clients = early_clients.extract_if(.., |(client, _)| client.proc.namespace == name);
        let clients: Vec<_> = clients.collect();
        drop(early_clients);
        clients.into_iter().try_for_each(|(client, user)| self.add_client(client, user, settings))
    }

    /// Removes a namespace. If its agent has no other, this waits for the agent to exit.
    pub fn remove(&self, name: &str) -> Result {
        let mut early_clients = self.early_clients.lock();
        early_clients.retain(|(client, _)| &*client.proc.namespace != name);
        let entry = self.find(name)?;
        update_shared(&self.by_name, |table| _ = table.remove(name));
        let Ok((agent, job)) = entry.get_agent() else { return Ok(()) };
        let is_last = !self.list_agents().iter().any(|other| Arc::ptr_eq(agent, other));
        drop(early_clients);
        if is_last {
            agent.close()
        } else {
            agent.end_job(job)
        }
        Ok(())
    }

    /// Registers a local rank. The first one of a namespace selects or starts the agent.
    pub fn add_client(
        &self,
        client: ClientInfo,
        user: User,
        settings: &Arc<AgentSettings>,
    ) -> Result {
        let mut early_clients = self.early_clients.lock();
        let Ok(entry) = self.find(&client.proc.namespace) else {
            early_clients.push((client, user));
            return Ok(());
        };
        let node = entry.namespace.find_node(client.proc.rank).ok_or(Status::ERR_BAD_PARAM)?;
        if entry.agent.get().is_none() {
            let agent = self.select_agent(&entry.namespace, node, user, settings)?;
            entry.agent.get_or_init(|| (agent.clone(), agent.add_job(&entry.namespace)));
        }
        drop(early_clients);
        let (agent, job) = entry.get_agent()?;
        agent.register_client(job, client, node, user)
    }

    pub fn remove_client(&self, proc: &wireup_types::Proc) -> Result {
        if self.early_clients.lock().extract_if(.., |(client, _)| client.proc == *proc).count() > 0
        {
            return Ok(());
        }
        let entry = self.find(&proc.namespace)?;
        entry.get_agent().and_then(|(agent, job)| agent.deregister_client(job, proc.rank))
    }

    fn select_agent(
        &self,
        namespace: &Namespace,
        node: NodeId,
        user: User,
        settings: &Arc<AgentSettings>,
    ) -> Result<Arc<HostedAgent>> {
        let mut agents = self.list_agents().into_iter();
        if let Some(agent) = agents.find(|agent| agent.user() == user && agent.can_serve(namespace))
        {
            return Ok(agent);
        }
        HostedAgent::start(namespace, node, user, settings.clone())
    }

    /// Lets the ranks of `agent` see a namespace that one of them has spawned on this node, even
    /// if the resource manager has yet to register a client of that namespace.
    pub fn attach_spawned(&self, agent: &Arc<HostedAgent>, name: &str) {
        let _guard = self.early_clients.lock();
        if let Ok(entry) = self.find(name)
            && entry.namespace.local_size == entry.namespace.size()
            && agent.can_serve(&entry.namespace)
        {
            entry.agent.get_or_init(|| (agent.clone(), agent.add_job(&entry.namespace)));
        }
    }
}
