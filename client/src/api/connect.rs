//! `PMIx_Connect` and `PMIx_Disconnect`. These are only collectives, and a connect also exchanges
//! the committed values.

use wireup_protocol::collective::{CollectiveKind, Contribution, Signature};
use wireup_types::{Info, Proc, Status, keys};

use super::client::Client;
use crate::{
    directives::Directives,
    error::Result,
    pending::Pending,
    protocol::collective::{Collective, check_result},
};

impl Client {
    /// Waits for all of `procs`, which can then read each other's values without a message
    /// (`PMIx_Connect`). If one of them is lost, the result is `ERR_LOST_CONNECTION`.
    pub fn connect_with(&self, procs: &[Proc], info: &[Info]) -> Result<Pending<()>> {
        self.retry_until_registered(procs, || self.change_connection(true, procs, info))
    }

    /// Waits for all of `procs`, which must have connected as exactly this set (`PMIx_Disconnect`).
    pub fn disconnect_from(&self, procs: &[Proc], info: &[Info]) -> Result<Pending<()>> {
        self.change_connection(false, procs, info)
    }

    fn change_connection(&self, open: bool, procs: &[Proc], info: &[Info]) -> Result<Pending<()>> {
        let timeout = Directives::new(info, &[keys::TIMEOUT])?.get_timeout()?;
        if procs.is_empty() {
            return Err(Status::ERR_BAD_PARAM);
        }
        let runtime = &self.runtime;
        let (mut state, _call) = runtime.lock_for_call(timeout)?;
        let members = runtime.resolver().resolve_members(&state.groups, procs)?;
        if !members.contains(runtime.me.id) {
            return Err(Status::ERR_NOT_A_MEMBER);
        }
        if !open && !state.sequence_numbers.is_connected(&members) {
            return Err(Status::ERR_INVALID_OPERATION);
        }
        let kind = CollectiveKind::Connection { open, count: None };
        let collective = Collective {
            signature: Signature { kind, members: members.clone() },
            contribution: Contribution { collect: open, timeout, annotations: Vec::new() },
        };
        let (pending, promise) = Pending::new(runtime);
        runtime.start_collective(&mut state, collective, move |runtime, state, result| {
            let result = result.and_then(|result| check_result(&result, false));
            state.sequence_numbers.finish_connection(open, members, result);
            promise.complete(runtime, state, result);
        });
        Ok(pending)
    }
}
