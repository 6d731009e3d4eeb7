//! `PMIx_Group_destruct`.

use wireup_protocol::collective::Contribution;
use wireup_types::{Info, Status, keys};

use crate::{
    api::client::Client,
    directives::Directives,
    error::Result,
    pending::Pending,
    protocol::{
        collective::{Collective, check_result},
        groups::validate_group_name,
    },
};

const DIRECTIVES: &[&str] = &[keys::GROUP_NOTIFY_TERMINATION, keys::TIMEOUT];

impl Client {
    /// Destructs group `name`, once all its current members have called (`PMIx_Group_destruct`).
    ///
    /// It never waits for a lost member: the result is then `ERR_LOST_CONNECTION`. If this call or
    /// the construct has set `GROUP_NOTIFY_TERMINATION`, it succeeds instead, and raises
    /// `GROUP_MEMBER_FAILED` for each lost member. After `ERR_TIMEOUT` the group still exists.
    pub fn destruct(&self, name: &str, info: &[Info]) -> Result<Pending<()>> {
        validate_group_name(name)?;
        let directives = Directives::new(info, DIRECTIVES)?;
        let notify_termination = directives.get_flag(keys::GROUP_NOTIFY_TERMINATION)?;
        let mut contribution =
            Contribution { timeout: directives.get_timeout()?, ..Contribution::default() };

        let (mut state, _call) = self.runtime.lock_for_call(contribution.timeout)?;
        let (destruct, signature, annotation) =
            state.groups.begin_destruct(name, notify_termination)?;
        contribution.annotations.extend(annotation);
        let collective = Collective { signature, contribution };

        let (pending, promise) = Pending::new(&self.runtime);
        self.runtime.start_collective(&mut state, collective, move |runtime, state, result| {
            let result = result.and_then(|result| {
                if let Some(lost) = state.groups.finish_destruct(&destruct, &result) {
                    runtime.report_failed_members(
                        state,
                        Status::GROUP_MEMBER_FAILED,
                        &destruct.name,
                        lost,
                    );
                }
                check_result(&result, destruct.notify_termination)
            });
            promise.complete(runtime, state, result);
        });
        Ok(pending)
    }
}
