//! Exchanges the agents' listen addresses and the job's secret through the resource manager's fence.
//!
//! Each node contributes three frames: its `NodeId`, the protocol version, and its addresses with a
//! random secret and whether the job keeps going. All nodes adopt the last two from the
//! lowest-numbered node, so that only that node has to ask the resource manager.

use std::{collections::BTreeMap, io, sync::Arc, time::Instant};

use bytes::Bytes;
use parking_lot::MutexGuard;
use wireup_protocol::{VersionMismatch, frame, handshake, host::AgentCommand};
use wireup_types::{ListenAddresses, NodeId, Proc, Rank, Secret};

use super::{HostedAgent, State};
use crate::server::{Callback, Result, slurm::BarrierAction};

impl HostedAgent {
    /// Starts the exchange, after the startup barrier if the resource manager needs one.
    pub(super) fn handle_first_client(self: &Arc<Self>, state: &mut MutexGuard<State>) {
        if state.addresses.is_none() || state.first_client_at.is_some() {
            return;
        }
        if self.node == NodeId(0) {
            self.resolve_keep_going(state);
        }
        let now = *state.first_client_at.insert(Instant::now());
        tracing::info!(
            namespace = %self.name,
            since_registration = ?now - self.registered_at,
            "the first rank has connected"
        );
        match &mut state.startup_barrier {
            Some(barrier) => {
                let action = barrier.handle_local_rank(now);
                self.run_barrier_action(state, action);
            }
            None => self.start_exchange(state),
        }
    }

    pub(super) fn run_barrier_action(
        self: &Arc<Self>,
        state: &mut State,
        action: Option<BarrierAction<Callback<Bytes>>>,
    ) {
        match action {
            Some(BarrierAction::NotifyParent(parent)) => {
                tracing::debug!(%parent, "startup barrier: notifying the parent node");
                let agent = self.clone();
                let on_response = move |_| {
                    let mut state = agent.state.lock();
                    let action = state.startup_barrier.as_mut().map(|barrier| barrier.complete());
                    agent.run_barrier_action(&mut state, action);
                };
                self.settings.manager.request_direct_modex(parent, Box::new(on_response));
            }
            Some(BarrierAction::Release(requests)) => {
                requests.into_iter().for_each(|respond| respond(Ok(Bytes::new())));
                if let (Some(start), Some(_)) = (state.first_client_at, &state.addresses) {
                    let (namespace, elapsed) = (&self.name, start.elapsed());
                    tracing::info!(%namespace, ?elapsed, "passed the startup barrier");
                    self.start_exchange(state);
                }
            }
            None => {}
        }
    }

    fn start_exchange(self: &Arc<Self>, state: &mut State) {
        let Some(addresses) = state.addresses.take() else { return };
        let mut contribution = Vec::new();
        frame::encode(&self.node, &mut contribution);
        handshake::send_version(&mut contribution).expect("writing to a Vec cannot fail");
        frame::encode(&(addresses, &self.secret, state.keep_going), &mut contribution);
        let (agent, start) = (Arc::downgrade(self), Instant::now());
        let on_complete = move |result| {
            if let Some(agent) = agent.upgrade() {
                agent.finish_exchange(&result, start);
            }
        };
        let all_ranks = vec![Proc::new(self.name.clone(), Rank::WILDCARD)];
        self.settings.manager.start_fence(all_ranks, None, contribution, Box::new(on_complete));
    }

    /// The agent gets `SetPeers` even after a failed fence, so that node-local calls still work.
    fn finish_exchange(&self, result: &Result<Vec<u8>>, start: Instant) {
        let hostnames = &self.hostnames;
        let mut addresses = vec![ListenAddresses::default(); hostnames.len()];
        let mut secrets = BTreeMap::new();
        let mut remaining = result.as_deref().unwrap_or_else(|status| {
            self.write_notice(&format!("the agents could not exchange their addresses: {status}"));
            &[]
        });
        while let Ok(NodeId(node)) = frame::read(&mut remaining)
            && let Some(slot) = addresses.get_mut(node as usize)
        {
            let entry: io::Result<(ListenAddresses, Secret, Option<bool>)> =
                handshake::receive_version(&mut remaining)
                    .and_then(|()| frame::read(&mut remaining));
            match entry.map_err(io::Error::downcast::<VersionMismatch>) {
                Ok((node_addresses, secret, keep_going)) => {
                    *slot = node_addresses;
                    secrets.insert(node, (secret, keep_going));
                }
                Err(Ok(mismatch)) => {
                    let message = format!("{} was refused: {mismatch}", hostnames[node as usize]);
                    return self.fail_all_namespaces(&mut self.state.lock(), &message);
                }
                Err(Err(_malformed)) => break,
            }
        }
        let (received_count, node_count) = (secrets.len(), addresses.len());
        tracing::info!(
            namespace = %self.name,
            received_count,
            node_count,
            elapsed = ?start.elapsed(),
            "exchanged addresses"
        );
        if let Ok(data) = result
            && received_count < node_count
        {
            self.write_notice(&format!(
                "the resource manager's fence returned the addresses of {received_count} of \
                 {node_count} nodes, in {} bytes",
                data.len()
            ));
        }
        let mut state = self.state.lock();
        if let Some((_, (secret, keep_going))) = secrets.pop_first() {
            self.set_keep_going(&mut state, keep_going == Some(true));
            state.send_command(AgentCommand::SetSecret(secret));
        }
        state.has_all_addresses = received_count == node_count;
        state.send_command(AgentCommand::SetPeers { addresses, failure_detector: None });
    }
}
