//! Fault-tolerant agreement: every surviving node of a team obtains the same decision.
//!
//! The protocol follows early-returning agreement (Herault et al., SC15) on a k-nomial tree.
//!
//! 1. In the reduce phase, each node merges its children's votes with its own vote and sends the
//!    result to its parent. The root's merged votes are the decision.
//! 2. In the broadcast phase, the decision travels down the tree. A node returns to its caller as
//!    soon as it has the decision.
//! 3. Each node retains the decision, because a node loss can give it a neighbour that lacks the
//!    decision. Acknowledgements travel up the tree, and a release travels down. Nothing waits for
//!    these messages, so they are piggybacked on later ones.
//!
//! | Module | Responsibility |
//! |---|---|
//! | `tree` | Computes a node's parent and children, given the lost nodes. |
//! | `merged_votes` | The value that is reduced and then decided. |
//! | `pending` | The reduce phase of one agreement. |
//! | `decided` | The broadcast phase of one agreement, and the retention of its decision. |
//! | `table` | Routes messages and node losses to all the agreements of a node. |

mod decided;
mod merged_votes;
mod pending;
mod table;
mod tree;

use std::collections::VecDeque;

pub use merged_votes::{Block, MergedVotes};
pub(crate) use table::AgreementTable;
pub use tree::Radix;
pub(crate) use tree::{MembershipView, TreePosition};
use wireup_types::NodeId;

use crate::{EngineTypes, Message, OperationId, Team};

/// An output of the [`AgreementTable`].
#[derive(Debug)]
pub(crate) enum Action<C: EngineTypes> {
    Send(NodeId, Message<C>),
    Decided(OperationId, Team, MergedVotes<C::Annotation>),
    NodeLost(NodeId),
}

/// The actions that the engine has yet to handle, oldest first.
#[derive(Debug)]
pub(crate) struct ActionQueue<C: EngineTypes>(VecDeque<Action<C>>);

impl<C: EngineTypes> ActionQueue<C> {
    pub fn send(&mut self, destination: NodeId, message: Message<C>) {
        self.push(Action::Send(destination, message));
    }

    pub fn pop(&mut self) -> Option<Action<C>> {
        self.0.pop_front()
    }

    fn push(&mut self, action: Action<C>) {
        self.0.push_back(action);
    }
}
