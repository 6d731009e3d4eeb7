//! Converts the nodes' decision into the result that members get.

use wireup_collectives::Outcome;
use wireup_protocol::{
    collective::{Annotation, CollectiveResult, ContextId, Signature},
    store::{Entry, StoreKey},
};
use wireup_types::{Encoded, Members};

use crate::{error::Result, jobs::JobTable, store::Store};

/// Summarizes the annotations of `decision`, and stores the `PMIX_GROUP_INFO` values among them.
pub(super) fn build_result(
    jobs: &JobTable,
    store: &mut Store,
    signature: &Signature,
    decision: Outcome<Annotation>,
) -> Result<CollectiveResult> {
    let context_id = ContextId::from_agreement(decision.timestamp.0);
    let [mut lost, mut left, mut late] = [(); 3].map(|()| Members::builder());
    let mut annotations = Vec::new();
    for annotation in decision.annotations {
        match annotation {
            Annotation::Lost(id) => lost.add_one(id),
            Annotation::Left(id) => left.add_one(id),
            Annotation::Late(id) => late.add_one(id),
            Annotation::GroupInfo(owner, name, value) => {
                for context in [context_id.0, 0] {
                    let key = StoreKey { context, ..StoreKey::new(owner, &name) };
                    store.insert(&Entry { key, version: 0, value: Encoded(&value) })?;
                }
            }
            Annotation::Follows(..) => {}
            other => annotations.push(other),
        }
    }
    let (mut lost, left) = (lost.build(), left.build());
    if !decision.lost.is_empty() {
        let is_lost = |node| decision.lost.binary_search(&node).is_ok();
        lost = lost.union(&jobs.filter_by_node(&signature.members, is_lost));
    }
    let late = late.build().difference(&lost).difference(&left);
    Ok(CollectiveResult { context_id, lost: lost.difference(&left), left, late, annotations })
}
