//! The namespaces whose local ranks have not started.

use std::mem;

use wireup_types::{JobSpec, ProcId};

use super::{binding::CpuBinder, namespace::LocalNamespace, session_dirs::SessionDirs};
use crate::channel::{EventSender, NamespaceSpec, NodeSetup, NodeTarget, StartError};

/// Holds each namespace, and its ranks' CPUs, from its preparation until its ranks start.
pub struct StartQueue<'a> {
    target: NodeTarget,
    session_dirs: &'a SessionDirs,
    binder: CpuBinder,
    /// The launcher has not yet approved its start.
    prepared: Option<LocalNamespace>,
    /// The number of local ranks in all namespaces that have been approved.
    rank_count: usize,
    /// These start as soon as the agent is ready.
    approved: Vec<LocalNamespace>,
    /// Spawned ranks that failed to start. They are reported as exited only once the launcher
    /// ignores their namespace's failures.
    failed_ranks: Vec<ProcId>,
}

impl<'a> StartQueue<'a> {
    pub fn new(setup: &NodeSetup, session_dirs: &'a SessionDirs) -> Self {
        Self {
            target: setup.target.clone(),
            session_dirs,
            binder: CpuBinder::new(setup),
            prepared: None,
            rank_count: 0,
            approved: Vec::new(),
            failed_ranks: Vec::new(),
        }
    }

    /// Checks that the local ranks of `spec` can start, and chooses their CPUs.
    pub fn prepare(
        &mut self,
        spec: &NamespaceSpec,
        events: &EventSender,
    ) -> Result<(), StartError> {
        // A namespace that is still prepared was rejected by another node.
        let rejected = self.prepared.take();
        rejected.iter().flat_map(LocalNamespace::proc_ids).for_each(|id| self.binder.release(id));
        let mut namespace = LocalNamespace::prepare(spec, &self.target, self.session_dirs)?;
        self.binder.bind_ranks(&mut namespace, spec.binding.as_ref(), events)?;
        namespace.first_node_rank = self.rank_count;
        self.prepared = Some(namespace);
        Ok(())
    }

    /// Returns the prepared namespace as the agent must register it.
    pub fn get_prepared_job(&self) -> Option<&JobSpec> {
        self.prepared.as_ref().map(|namespace| &namespace.job)
    }

    pub fn approve_prepared(&mut self) {
        self.rank_count += self.prepared.as_ref().map_or(0, |namespace| namespace.ranks.len());
        self.approved.extend(self.prepared.take());
    }

    pub fn count_approved_ranks(&self) -> usize {
        self.approved.iter().map(|namespace| namespace.ranks.len()).sum()
    }

    pub fn take_approved(&mut self) -> Vec<LocalNamespace> {
        mem::take(&mut self.approved)
    }

    pub fn add_failed_ranks(&mut self, ids: impl Iterator<Item = ProcId>) {
        self.failed_ranks.extend(ids);
    }

    /// Removes and returns the ranks that failed to start and satisfy `predicate`.
    pub fn take_failed_ranks(&mut self, predicate: impl Fn(ProcId) -> bool) -> Vec<ProcId> {
        self.failed_ranks.extract_if(.., |&mut id| predicate(id)).collect()
    }

    /// Makes the CPUs of rank `id` available to later namespaces.
    pub fn release_cpus(&mut self, id: ProcId) {
        self.binder.release(id);
    }
}
