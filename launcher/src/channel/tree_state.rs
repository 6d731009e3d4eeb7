//! The state that the channels of one process share with their tree.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    rc::Rc,
};

use tokio::{sync::mpsc::UnboundedSender, time::Instant};
use wireup_types::NodeId;

use super::{
    messages::{CommandEnvelope, EventEnvelope, NodeTarget},
    replay::ReplayLog,
};

pub struct TreeState {
    /// The commands for the nodes that this process reaches through another node.
    pub command_log: RefCell<ReplayLog<Rc<CommandEnvelope>>>,
    /// Those of these nodes of which no event has arrived.
    pub unseen_nodes: RefCell<BTreeSet<NodeId>>,
    /// When a login to another machine first succeeded.
    pub first_login: Cell<Option<Instant>>,
    pub phase: Cell<TreePhase>,
    pub orphans: UnboundedSender<Orphans>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TreePhase {
    /// The children of a lost node are adopted.
    Adopting,
    /// The descendants of a lost node are lost too.
    Fixed,
    /// This node is lost, and another process adopts its children, so no closure is reported.
    Released,
}

/// The descendants of a node that does not relay their messages.
pub struct Orphans {
    pub descendants: Vec<NodeTarget>,
    /// Those that have not been reported as closed.
    pub open_nodes: BTreeSet<NodeId>,
    /// Keeps the process from exiting before each of them is reported as closed.
    pub events: UnboundedSender<EventEnvelope>,
}
