//! Asks hosts for their capacities before any rank is placed, through a launch tree of its own.

use std::{rc::Rc, time::Duration};

use tokio::{sync::mpsc, time::timeout};
use wireup_protocol::host::Algorithm;
use wireup_topology::BindingPolicy;
use wireup_types::{LinkSettings, NodeId};

use crate::{
    app::Binding,
    channel::{
        EventEnvelope, LaunchTree, MachineLoad, NodeEvent, NodeTarget, ProbeRequest, SharedConfig,
        StartError,
    },
    environment::{self, Variables},
    placement::{HostCapacity, HostProbe, Node, PlacementError},
    process::{Reaper, block_on},
    remote::{LaunchAgent, LaunchAgentKind},
    rlimit::reserve_descriptors,
};

/// How hosts are reached to ask for their capacities.
pub struct ProbeSettings {
    /// How processes are started on other machines.
    pub launch_agent: LaunchAgent,
    /// How many other machines one process starts directly.
    pub fanout: usize,
    /// The interfaces and ports on which the launcher may listen.
    pub links: LinkSettings,
    /// How long the hosts may take to answer.
    pub timeout: Duration,
}

impl HostProbe for ProbeSettings {
    fn probe_hosts(
        &self,
        nodes: &[Node],
        policy: &BindingPolicy,
        exports: &Variables,
    ) -> Result<Vec<HostCapacity>, PlacementError> {
        let is_srun = self.launch_agent.kind == LaunchAgentKind::Srun;
        // Only visibility lists affect a capacity, and srun gives each node its own.
        let mut variables = Variables::new();
        if policy.assigns_gpus {
            variables
                .extend((!is_srun).then(environment::get_forwarded_variables).unwrap_or_default());
            variables.extend(exports.iter().cloned());
        }
        // No agent starts, so the agents' settings are not used.
        let config = Rc::new(SharedConfig {
            probe: Some(ProbeRequest { policy: policy.clone(), variables }),
            launch_agent: self.launch_agent.clone(),
            fanout: if self.launch_agent.is_scheduler() { usize::MAX } else { self.fanout },
            hostnames: Vec::new(),
            links: self.links.clone(),
            algorithm: Algorithm::Auto,
            keep_going: false,
            skip_default_handlers: false,
            node_timeout: self.timeout,
            loss_timeout: self.timeout,
            launch_timeout: self.timeout,
            binding: Binding::default(),
            log_filter: None,
        });
        let to_target = |(node, host): (NodeId, &Node)| NodeTarget {
            node,
            login: host.login.clone(),
            machine_load: MachineLoad::default(),
            preceding_rank_count: 0,
        };
        let targets: Vec<_> = (0..).map(NodeId).zip(nodes).map(to_target).collect();
        reserve_descriptors(LaunchTree::count_descriptors(&targets, config.fanout));
        block_on(async {
            let (sender, mut events) = mpsc::unbounded_channel();
            let reaper = Reaper::start()?;
            let tree = LaunchTree::start_root(&config, &targets, None, &reaper, &sender).await;
            drop(sender);
            let mut capacities = vec![None; nodes.len()];
            let collection = collect_capacities(&mut events, nodes, &mut capacities);
            let result = timeout(self.timeout, collection).await;
            tree.disconnect_all();
            while events.recv().await.is_some() {}
            result.unwrap_or(Ok(()))?;
            let check_answer = |(node, capacity): (&Node, Option<HostCapacity>)| {
                capacity.ok_or_else(|| {
                    PlacementError::on_host(
                        &node.name,
                        "it did not report its topology within --launch-timeout",
                    )
                })
            };
            nodes.iter().zip(capacities).map(check_answer).collect()
        })
    }
}

/// Fills `capacities` from `events`, until all are known or one node has failed.
async fn collect_capacities(
    events: &mut mpsc::UnboundedReceiver<EventEnvelope>,
    nodes: &[Node],
    capacities: &mut [Option<HostCapacity>],
) -> Result<(), PlacementError> {
    let mut pending_count = nodes.len();
    while pending_count > 0
        && let Some(EventEnvelope { from: NodeId(index), event, .. }) = events.recv().await
    {
        let (name, capacity) = (&nodes[index as usize].name, &mut capacities[index as usize]);
        match event {
            _ if capacity.is_some() => {}
            NodeEvent::Capacity(answer) => {
                (*capacity, pending_count) = (Some(answer), pending_count - 1)
            }
            NodeEvent::StartFailed(StartError::Binding(error)) => {
                return Err(PlacementError::on_host(name, error));
            }
            NodeEvent::StartFailed(error) => return Err(PlacementError::on_host(name, error)),
            NodeEvent::Closed(error) => return Err(PlacementError::on_host(name, error)),
            _ => {}
        }
    }
    Ok(())
}
