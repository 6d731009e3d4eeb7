//! `PMIx_Group_*`: constructing, leaving and destructing groups.

use std::ffi::c_uint;

use wireup_abi::callbacks::InfoCbFunc;
use wireup_client::{Client, Group, Pending, Status, Value, keys};

use super::results::{InfoCompletion, Results};
use crate::Result;
use crate::boundary::{Context, Out, Str, require};
use crate::heap::MallocArray;
use crate::types::{CInfo, CProc, CProcs, CValue, Element, read_infos, read_procs, write_members};

impl InfoCompletion<'_> {
    fn run_construct<G>(self, start: impl FnOnce(&Client) -> Result<Pending<G>>) -> Status
    where
        G: Into<Option<Group>> + Send + 'static,
    {
        let is_blocking = matches!(self, Self::Blocking(..));
        let start = |client: &Client| {
            if is_blocking {
                client.may_block()?;
            }
            start(client)
        };
        self.run(start, |group| write_group_results(group.into()))
    }
}

/// Like [`Group::results`], without an intermediate copy of the members.
fn write_group_results(group: Option<Group>) -> Result<Results> {
    let Some(Group { name, context_id, members, .. }) = group else {
        return Ok(Results::default());
    };
    let values = [
        (keys::GROUP_CONTEXT_ID, CValue::from_value(&Value::Size(context_id as usize))?),
        (keys::GROUP_MEMBERSHIP, CValue::from_array(write_members(&members)?.into())?),
        (keys::GROUP_ID, CValue::from_value(&Value::from(&*name))?),
    ];
    MallocArray::collect(values.into_iter().map(|(key, value)| CInfo::new(key, value)))
}

/// Exports the blocking and `_nb` forms of a call that constructs a group.
macro_rules! export_group_constructor {
    ($blocking:ident, $nb:ident($($argument:ident: $type:ty),*) $start:expr) => {
        /// Free `*results` with `PMIX_INFO_FREE`. Pass NULL if you do not need the results.
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $blocking(
            $($argument: $type,)*
            results: Out<*mut CInfo>,
            nresults: Out<usize>,
        ) -> Status {
            // SAFETY: the caller's contract.
            InfoCompletion::Blocking(results, nresults).run_construct(unsafe { $start })
        }

        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $nb(
            $($argument: $type,)*
            callback: Option<InfoCbFunc>,
            context: Context,
        ) -> Status {
            // SAFETY: the caller's contract.
            InfoCompletion::Callback(callback, context).run_construct(unsafe { $start })
        }
    };
}

export_group_constructor! {
    PMIx_Group_construct,
    PMIx_Group_construct_nb(
        name: Str, procs: *const CProc, nprocs: usize, info: *const CInfo, ninfo: usize
    )
    |client: &Client| {
        let procs = CProcs::new(procs, nprocs, client.me())?;
        client.construct(name.name()?, &procs, &read_infos(info, ninfo)?)
    }
}

export_group_constructor! {
    PMIx_Group_invite,
    PMIx_Group_invite_nb(
        name: Str, procs: *const CProc, nprocs: usize, info: *const CInfo, ninfo: usize
    )
    |client: &Client| {
        let procs = read_procs(procs, nprocs, client.me())?;
        client.invite(name.name()?, &procs, &read_infos(info, ninfo)?)
    }
}

export_group_constructor! {
    PMIx_Group_join,
    PMIx_Group_join_nb(
        name: Str, leader: Option<&CProc>, option: c_uint, info: *const CInfo, ninfo: usize
    )
    |client: &Client| {
        let leader = leader.map(CProc::to_proc).transpose()?;
        client.join(name.name()?, leader.as_ref(), parse_group_opt(option)?, &read_infos(info, ninfo)?)
    }
}

/// Returns whether a `pmix_group_opt_t` is `PMIX_GROUP_ACCEPT`.
fn parse_group_opt(option: c_uint) -> Result<bool> {
    require([false, true].get(option as usize).copied())
}

export_blocking_and_nb! {
    PMIx_Group_destruct, PMIx_Group_destruct_nb(name: Str)
    run_collective |client, info| client.destruct(name.name()?, info);

    PMIx_Group_leave, PMIx_Group_leave_nb(name: Str)
    run_local |client, info| client.leave(name.name()?, info);
}
