//! `PMIx_Init`, `PMIx_Finalize` and `PMIx_Abort`.

use std::{io, time::Duration};

use tracing::debug;
use wireup_protocol::{
    client::ClientRequest,
    store::{BOUND_CPUS_KEY, StoreKey},
};
use wireup_shm::SpinWait;
use wireup_topology::CpuSet;
use wireup_types::{Info, Proc, ProcId, Range, Rank, Status, Value, keys};

use super::client::Client;
use crate::{
    connection::{Connection, Established, LIVENESS_CHECK_INTERVAL},
    directives::Directives,
    error::{ConnectError, Result},
    logging,
    pending::Pending,
    runtime::{Runtime, is_progress_thread},
};

const DIRECTIVES: &[&str] = &[
    keys::EMBED_BARRIER,
    keys::PROGRAMMING_MODEL,
    keys::MODEL_LIBRARY_NAME,
    keys::MODEL_LIBRARY_VERSION,
    keys::THREADING_MODEL,
];

impl Client {
    /// Connects to the job that this process was started in (`PMIx_Init`).
    pub fn connect() -> std::result::Result<Self, ConnectError> {
        let client = Self::connect_lazily()?;
        client.runtime.start_progress_thread(&mut client.runtime.lock())?;
        Ok(client)
    }

    /// Like [`connect`](Self::connect), but starts the progress thread only when it is first needed,
    /// which makes a launch faster.
    ///
    /// Until then, a [`Pending`] that is only stored makes no progress, so wait for each one or give
    /// it a callback immediately. Before a call that will have a callback, see
    /// [`prepare_callbacks`](Self::prepare_callbacks).
    pub fn connect_lazily() -> std::result::Result<Self, ConnectError> {
        Connection::open_agent().map(Self::from_connection).inspect(Self::wait_for_debugger)
    }

    /// Creates a singleton: a job that consists of this process, with no launcher.
    pub fn alone() -> io::Result<Self> {
        Connection::open_singleton().map(Self::from_connection)
    }

    fn from_connection(established: Established) -> Self {
        let Established { connection, init, job, .. } = &established;
        logging::init_from_environment(init.id.rank);
        if established.channel_init.never_yield {
            SpinWait::never_yield();
        }
        let cpu_count = count_job_cpus(connection, init.id);
        // The agent of a single-node job sleeps while its ranks are in a barrier, so it needs no CPU.
        let busy_processes = init.processes_on_machine - u32::from(job.hostnames.len() == 1);
        let may_spin = busy_processes <= cpu_count;
        if may_spin {
            wireup_shm::prefault_pages();
        } else {
            // The ranks that are still starting need the CPUs more than the first wait does.
            SpinWait::skip_next_yield();
        }
        debug!(namespace = &*job.namespace, cpu_count, busy_processes, may_spin, "initialized");
        Self { runtime: Runtime::new(established, may_spin) }
    }

    /// Disconnects from the job (`PMIx_Finalize`), after running the callbacks and event handlers
    /// that are due. Calls in flight fail with `ERR_INIT`, and the groups that this process still
    /// belongs to count it as lost.
    pub fn finalize(&self) -> Result<()> {
        let runtime = &self.runtime;
        if runtime.is_forked_child() {
            // The connection belongs to the parent.
            return Ok(());
        }
        if is_progress_thread() {
            return Err(Status::ERR_WOULD_BLOCK);
        }
        self.wait_for_finalize_upcall();
        runtime.begin_finalize()?;
        runtime.flush_tasks();
        quiesce_constructs(runtime);

        let mut state = runtime.lock();
        runtime.withdraw_from_barriers(&mut state);
        state.sequence_numbers.avoids_unnumbered_barriers |= state.barriers.has_unnumbered_calls();
        let request = ClientRequest::Finalize(
            std::mem::take(&mut state.sequence_numbers),
            state.groups.remove_all(),
        );
        let result = runtime.send_message(&mut state, &request);
        runtime.close(&mut state, Status::ERR_INIT);
        runtime.stop_progress_thread(state)?;
        runtime.connection.shutdown();
        debug!("finalized");
        result
    }

    /// Makes the launcher terminate `procs`, or the caller's namespace if `procs` is empty
    /// (`PMIx_Abort`). If the caller is among them, this returns only on failure.
    pub fn abort(&self, status: i32, message: &str, procs: &[Proc]) -> Result<()> {
        let runtime = &self.runtime;
        let _call = runtime.starting_calls.add_call(Some(Duration::ZERO));
        let mut state = runtime.lock();
        let targets = runtime.resolver().resolve_members(&state.groups, procs)?;
        let includes_caller = targets.contains(runtime.me.id);
        runtime
            .send_message(&mut state, &ClientRequest::Abort(targets, status, message.to_owned()))?;
        drop(state);
        if !includes_caller {
            return Ok(());
        }
        loop {
            std::thread::sleep(LIVENESS_CHECK_INTERVAL);
            runtime.check_agent_liveness(None);
            runtime.lock().check_open()?;
        }
    }

    /// Raises `MODEL_DECLARED` in this process if `info`, the directives of a `PMIx_Init`, describes
    /// a programming model.
    pub fn declare_model(&self, info: &[Info]) -> Result<()> {
        let is_model =
            |info: &&Info| info.key != keys::EMBED_BARRIER && DIRECTIVES.contains(&&*info.key);
        let mut model = Vec::from_iter(info.iter().filter(is_model).cloned());
        if model.is_empty() {
            return Ok(());
        }
        model.push(Info::new(keys::EVENT_NON_DEFAULT, true));
        self.notify(Status::MODEL_DECLARED, None, Range::ProcLocal, &model).map(drop)
    }

    /// Validates the directives of `PMIx_Init` or `PMIx_Finalize`, and runs a fence if
    /// `PMIX_EMBED_BARRIER` is set.
    pub fn embedded_barrier(&self, info: &[Info]) -> Result<()> {
        match Directives::new(info, DIRECTIVES)?.is_set(keys::EMBED_BARRIER)? {
            true => self.fence(&[], &[])?.wait(),
            false => Ok(()),
        }
    }
}

/// Waits until each group under construction is either stored here or abandoned by the agent.
fn quiesce_constructs(runtime: &Runtime) {
    let mut state = runtime.lock();
    if state.groups.is_constructing() {
        runtime.withdraw_from_barriers(&mut state);
        let pending =
            Pending::from_request(runtime, &mut state, ClientRequest::Quiesce, |_, _| Ok(()));
        drop(state);
        // This fails only if the agent is lost, which the `Finalize` request also reports.
        let _ = pending.and_then(Pending::wait);
    }
}

/// Returns how many CPUs the job has on this machine. A bound rank's affinity is only its share.
fn count_job_cpus(connection: &Connection, me: ProcId) -> u32 {
    let key = StoreKey::new(ProcId { rank: Rank::WILDCARD, ..me }, BOUND_CPUS_KEY);
    match connection.read_stored(&key, |value| value.decode().ok()).ok().flatten().flatten() {
        Some(Value::U32(count)) => count,
        _ => CpuSet::of_this_thread().unwrap_or_default().len().max(1) as u32,
    }
}
