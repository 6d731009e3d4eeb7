//! The agreements of the agents themselves, in which no rank takes part.

use wireup_collectives::{OperationId, Team};
use wireup_protocol::collective::{Annotation, Signature};
use wireup_types::{JobId, Members, NodeId};

use super::CollectiveTable;
use crate::context::Context;

/// The ID of the agreement in which agents shut down together. The IDs of collectives are hashes.
pub(super) const SHUTDOWN_OPERATION: OperationId = OperationId(*b"wireup shutdown\0");
/// The ID of each agreement on the [expiry](crate::expiry) of namespaces.
pub(super) const EXPIRY_OPERATION: OperationId = OperationId(*b"wireup expiry\0\0\0");

impl CollectiveTable {
    /// Votes in the last agreement, which ends with [`EngineEvent::ShutdownAgreed`](super::EngineEvent::ShutdownAgreed).
    pub fn vote_to_shut_down(&mut self, context: &mut Context) {
        let team = context.get_participants(&context.jobs.all_procs()).team.clone();
        self.vote_in_agreement(SHUTDOWN_OPERATION, team, Vec::new());
    }

    /// Votes to keep the candidates that are `in_use`. This ends with [`EngineEvent::ExpiryAgreed`](super::EngineEvent::ExpiryAgreed).
    pub fn vote_on_expiry(&mut self, context: &Context, in_use: Vec<JobId>) {
        let team = (0..context.jobs.node_count()).map(NodeId).collect();
        let annotations = in_use.into_iter().map(Annotation::JobInUse).collect();
        self.vote_in_agreement(EXPIRY_OPERATION, team, annotations);
    }

    fn vote_in_agreement(&mut self, id: OperationId, team: Team, annotations: Vec<Annotation>) {
        // The engine needs a signature only for floods, and this agreement has none.
        self.engine.open(id, team, Signature::for_fence(Members::default()).into());
        self.engine.vote(id, annotations, None);
    }
}
