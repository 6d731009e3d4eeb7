//! `PMIx_Fence`.

use wireup_protocol::collective::{Contribution, Signature};
use wireup_types::{Info, Status, keys};

use super::client::Client;
use crate::{
    directives::Directives,
    error::Result,
    pending::Pending,
    procs::Procs,
    protocol::collective::{Collective, check_result},
};

const DIRECTIVES: &[&str] = &[
    keys::COLLECT_DATA,
    keys::COLLECT_GENERATED_JOB_INFO,
    keys::TIMEOUT,
    keys::GROUP_FT_COLLECTIVE,
];

impl Client {
    /// Waits for all of `procs`, or for the caller's namespace if `procs` is empty (`PMIx_Fence`). A
    /// group's name can be used as a namespace.
    ///
    /// With `COLLECT_DATA`, the values that they have committed can then be read without a message.
    /// If one of them is lost, the result is `ERR_LOST_CONNECTION`, unless `GROUP_FT_COLLECTIVE` is
    /// set.
    pub fn fence(&self, procs: &(impl Procs + ?Sized), info: &[Info]) -> Result<Pending<()>> {
        self.retry_until_registered(procs, || self.start_fence(procs, info))
    }

    #[inline]
    fn start_fence(&self, procs: &(impl Procs + ?Sized), info: &[Info]) -> Result<Pending<()>> {
        let directives = Directives::new(info, DIRECTIVES)?;
        let tolerate_lost = directives.is_set(keys::GROUP_FT_COLLECTIVE)?;
        let collect = directives.is_set(keys::COLLECT_DATA)?;
        let contribution =
            Contribution { collect, timeout: directives.get_timeout()?, annotations: Vec::new() };

        let runtime = &self.runtime;
        let (mut state, _call) = runtime.lock_for_call(contribution.timeout)?;
        let resolved = runtime.resolver().resolve_procs(&state.groups, procs)?;
        let (signature, guard) = if let Some(name) = resolved.whole_group {
            // Members learn of a leave at different times, so a group's fence is identified by the
            // group and not by its current members.
            let (signature, guard) = state.groups.begin_fence(&name)?;
            (signature, Some(guard))
        } else {
            let own_members = runtime.resolver().get_own_members();
            // Numbered fences can overlap, but each set of them has a counter until the process ends.
            let is_numbered =
                resolved.members.as_ref().is_none_or(|members| *members == own_members);
            let members = resolved.members.unwrap_or(own_members);
            if !members.contains(runtime.me.id) {
                return Err(Status::ERR_NOT_A_MEMBER);
            }
            let signature = Signature::for_fence(members);
            (
                if is_numbered { state.sequence_numbers.add_number(signature) } else { signature },
                None,
            )
        };
        let (pending, promise) = Pending::new(runtime);
        let collective = Collective { signature, contribution };
        runtime.start_collective(&mut state, collective, move |runtime, state, result| {
            drop(guard);
            let result = result.and_then(|result| check_result(&result, tolerate_lost));
            promise.complete(runtime, state, result);
        });
        Ok(pending)
    }
}
