//! Records which local members hold the group that a construct has formed.

use wireup_protocol::collective::CollectiveResult;
use wireup_types::Members;

use super::{CollectiveTable, Dependencies, LocalCollective};
use crate::context::Context;

/// Keeps the namespaces of a new group from expiring while a local member holds that group.
pub(super) fn record_group_holders(
    context: &mut Context,
    construct: &LocalCollective,
    result: &CollectiveResult,
) {
    let signature = construct.signature();
    if signature.members.spans_jobs()
        && let Some(members) = result.find_group_members(signature).filter(Members::spans_jobs)
    {
        for request in construct.callers() {
            if context.clients.expects_response(&request)
                && members.contains(context.clients[request.client].id)
            {
                context.clients[request.client].add_group(result.context_id, &members);
            }
        }
    }
}

impl CollectiveTable {
    /// A member that finalizes after its call never learns of the group, so it cannot abandon it.
    pub(super) fn abandon_group_of_finalized_callers(
        &mut self,
        deps: &mut Dependencies<'_>,
        collective: &LocalCollective,
        result: &CollectiveResult,
    ) {
        for request in collective.callers() {
            let id = deps.context.clients[request.client].id;
            if !deps.context.clients.expects_response(&request)
                && !result.left.contains(id)
                && !deps.liveness.is_terminated(id)
            {
                deps.liveness.groups.abandon(deps.context, request.client, &[result.context_id]);
                self.handle_absence(deps);
            }
        }
    }
}
