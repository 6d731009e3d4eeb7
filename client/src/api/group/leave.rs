//! `PMIx_Group_leave`.

use wireup_protocol::client::ClientRequest;
use wireup_types::{Info, Status, keys};

use crate::{
    api::client::Client, directives::Directives, error::Result, pending::Pending,
    protocol::groups::validate_group_name, resolve::has_foreign_member,
};

impl Client {
    /// Leaves group `name` immediately (`PMIx_Group_leave`). The other members receive `GROUP_LEFT`,
    /// and their fences and destruct no longer wait for this process.
    pub fn leave(&self, name: &str, info: &[Info]) -> Result<Pending<()>> {
        validate_group_name(name)?;
        Directives::new(info, &[keys::TIMEOUT])?;
        let runtime = &self.runtime;
        let mut state = runtime.lock_open()?;
        if has_foreign_member(&state.groups.get(name)?.current_members()) {
            return Err(Status::ERR_NOT_SUPPORTED);
        }
        if let Some(leave) = state.groups.leave(name, runtime.me.id)? {
            runtime.send_message(&mut state, &ClientRequest::Leave(leave))?;
        }
        Ok(Pending::ready(runtime, Ok(())))
    }
}
