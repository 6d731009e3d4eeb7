//! What tools see of a resource manager's server.

use std::{sync::Arc, time::Duration};

use wireup_protocol::{
    client::Event,
    frame,
    service::{ServiceResponse, ServiceResult},
    tool::{Channels, JobStatus},
    upcall::Upcall,
};
use wireup_types::{Proc, Status};

use super::{
    Callback, HostKind, ResourceManager, Result, list_event_targets, sanitize::sanitize_upcall,
    table::NamespaceTable, upcall_quota::UpcallQuota,
};
use crate::tools::{self, ToolBackend, ToolCredentials};

/// The size of a process's name in an upcall.
const PROC_BYTES: usize = 260;

pub(super) struct ServerBackend {
    pub manager: Arc<dyn ResourceManager>,
    pub namespaces: NamespaceTable,
    /// Limits the upcalls that tools cause.
    pub upcall_quota: UpcallQuota,
}

/// Starts an asynchronous call and waits for its result.
fn wait_for_callback<T: Send + 'static>(
    timeout: Duration,
    start: impl FnOnce(Callback<T>),
) -> Result<T> {
    let (sender, result) = std::sync::mpsc::channel();
    start(Box::new(move |outcome| drop(sender.send(outcome))));
    result.recv_timeout(timeout).unwrap_or(Err(Status::ERR_TIMEOUT))
}

impl ToolBackend for ServerBackend {
    fn has_jobs(&self, uid: u32) -> bool {
        !self.namespaces.list_agents_of(uid).is_empty()
    }

    fn connect_tool(&self, credentials: ToolCredentials) -> Result<Proc> {
        let reservation = self.upcall_quota.reserve(0)?;
        wait_for_callback(tools::REQUEST_TIMEOUT, |callback| {
            self.manager.connect_tool(credentials, reservation.release_on_call(callback))
        })
    }

    fn query_jobs(&self, uid: u32) -> Vec<JobStatus> {
        let owned = self.namespaces.list_agents_of(uid).into_iter();
        owned
            .filter_map(|agent| {
                wait_for_callback(tools::REQUEST_TIMEOUT, |callback| {
                    agent.query_job_status(callback)
                })
                .ok()
            })
            .collect()
    }

    fn run_upcall(
        &self,
        caller: &Proc,
        credentials: ToolCredentials,
        mut upcall: Upcall,
    ) -> ServiceResult {
        let ToolCredentials { uid, gid, .. } = credentials;
        let owns_all = |procs: &[Proc]| {
            !procs.is_empty() && procs.iter().all(|proc| self.owns_namespace(uid, &proc.namespace))
        };
        match &upcall {
            Upcall::Notify(code, range, info) => {
                let event = Event { code: *code, source: caller.clone(), info: info.clone() };
                let targets = list_event_targets(*range, &event)?;
                let agents = self.namespaces.list_agents_of(uid);
                if agents.iter().any(|agent| agent.is_backed_up()) {
                    return Err(Status::ERR_OUT_OF_RESOURCE);
                }
                agents.iter().for_each(|agent| agent.deliver_event(targets.as_deref(), &event));
                return Ok(ServiceResponse::Done);
            }
            Upcall::JobControl(targets, _) | Upcall::PushInput(targets, _)
                if !owns_all(targets) =>
            {
                return Err(Status::ERR_NO_PERMISSIONS);
            }
            Upcall::JobControl(..) | Upcall::PushInput(..) | Upcall::Spawn(..) => {}
            _ => return Err(Status::ERR_NOT_SUPPORTED),
        }
        let mut names = self.namespaces.list_names().into_iter();
        if names.any(|name| HostKind::from_namespace(&name) == HostKind::Slurm) {
            return Err(Status::ERR_NOT_SUPPORTED);
        }
        sanitize_upcall(&mut upcall, caller, (uid, gid))?;
        let reservation = self.upcall_quota.reserve(frame::encoded_len(&upcall))?;
        wait_for_callback(tools::COMMAND_TIMEOUT, |callback| {
            self.manager.start_upcall(caller.clone(), upcall, reservation.release_on_call(callback))
        })
    }

    fn owns_namespace(&self, uid: u32, namespace: &str) -> bool {
        let entry = self.namespaces.find(namespace);
        entry.is_ok_and(|entry| entry.get_agent().is_ok_and(|(agent, _)| agent.is_owned_by(uid)))
    }

    fn pull(&self, procs: &[Proc], channels: Channels) -> Result {
        let reservation = self.upcall_quota.reserve(procs.len() * PROC_BYTES)?;
        wait_for_callback(tools::REQUEST_TIMEOUT, |callback| {
            self.manager.pull_output(
                procs.to_vec(),
                channels,
                reservation.release_on_call(callback),
            )
        })
    }
}
