//! Connects the membership protocol of a job without a launcher to the agent's other protocols.

use std::time::Instant;

use wireup_protocol::membership::{MembershipMessage, RankActivity};
use wireup_types::NodeId;

use super::Agent;
use crate::{error::Result, membership::Membership};

impl Agent {
    #[inline]
    pub(super) fn poll_membership_timeout(&self) -> Option<Instant> {
        self.resource_manager.as_ref()?.membership.as_ref().map(Membership::poll_timeout)
    }

    pub(super) fn handle_membership_timeout(&mut self) -> Result<()> {
        let membership = self.resource_manager.as_mut().and_then(|mode| mode.membership.as_mut());
        let Some(membership) = membership else { return Ok(()) };
        if !membership.poll_tick(&mut self.context)? {
            return Ok(());
        }
        let (activity, overdue_nodes) = (self.get_rank_activity(), self.list_overdue_nodes());
        let membership = self.resource_manager.as_mut().and_then(|mode| mode.membership.as_mut());
        let membership = membership.expect("the protocol has just run");
        membership.handle_tick(&mut self.context, activity, &overdue_nodes)
    }

    fn get_rank_activity(&self) -> RankActivity {
        if self.context.clients.iter_live().next().is_none() {
            RankActivity::Ended
        } else if self.resource_manager.as_ref().is_some_and(|mode| mode.are_ranks_stopped) {
            RankActivity::Stopped
        } else if self.is_idle() {
            RankActivity::Idle
        } else {
            RankActivity::Running
        }
    }

    pub(super) fn handle_ranks_stopped(&mut self, are_stopped: bool) {
        self.resource_manager.iter_mut().for_each(|mode| mode.are_ranks_stopped = are_stopped);
        if !are_stopped {
            self.context.timers.set_paused(false);
        }
        let activity = self.get_rank_activity();
        let membership = self.resource_manager.iter().flat_map(|mode| &mode.membership);
        membership.for_each(|membership| membership.send_heartbeat(&mut self.context, activity));
    }

    pub(super) fn handle_membership_message(
        &mut self,
        sender: NodeId,
        message: MembershipMessage,
    ) -> Result<()> {
        let membership = self.resource_manager.as_mut().and_then(|mode| mode.membership.as_mut());
        let Some(membership) = membership else { return Ok(()) };
        match membership.handle_message(&mut self.context, sender, message)? {
            Some(MembershipMessage::Echo { is_suspended }) => {
                let is_stopped =
                    matches!(self.get_rank_activity(), RankActivity::Stopped | RankActivity::Ended);
                self.context.timers.set_paused(is_suspended && is_stopped);
            }
            Some(MembershipMessage::Commit(nodes)) => {
                nodes.into_iter().for_each(|node| self.collectives.handle_node_loss(node));
            }
            Some(MembershipMessage::Departed(nodes)) => {
                let local_node = self.context.local_node();
                for node in nodes.into_iter().filter(|&node| node != local_node) {
                    if let Some(mode) = &mut self.resource_manager {
                        mode.handle_departure(&mut self.context, node, false);
                    }
                    self.collectives.handle_node_loss(node);
                }
            }
            Some(MembershipMessage::QueryPendingCalls) => {
                let calls = Box::new(self.list_pending_calls());
                self.context.send_membership(sender, MembershipMessage::PendingCalls(calls));
            }
            Some(MembershipMessage::BreakDeadlock(class)) => self.break_deadlock(class),
            _ => {}
        }
        Ok(())
    }
}
