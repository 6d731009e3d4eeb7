//! The `PMIx_Group_*` calls.

use std::ptr;

use pyo3::prelude::*;
use wireup_abi::types::CProc;

use super::Client;
use crate::{
    Object,
    arguments::{Infos, Members, Str, StructArg},
    call,
    results::{InfoResult, OpResult},
};

blocking_and_nb! {
    /// Constructs a group of peers, which must all call this, or of the whole job if peers is
    /// empty.
    group_construct, group_construct_nb(group: Str, peers: Members, pyinfo: Infos) -> InfoResult
        = PMIx_Group_construct_nb(
            group.as_ptr(), peers.0.as_ptr(), peers.0.len(), pyinfo.as_ptr(), pyinfo.len()
        );

    /// Waits for a leader's construct to add the caller with PMIX_GROUP_ADD_MEMBERS. C expresses
    /// that with an empty list of peers, which in Python means the whole job.
    group_await, group_await_nb(group: Str, pyinfo: Infos) -> InfoResult
        = PMIx_Group_construct_nb(group.as_ptr(), ptr::null(), 0, pyinfo.as_ptr(), pyinfo.len());

    /// Invites peers to a group, and completes when all have answered.
    group_invite, group_invite_nb(group: Str, peers: Members, pyinfo: Infos) -> InfoResult
        = PMIx_Group_invite_nb(
            group.as_ptr(), peers.0.as_ptr(), peers.0.len(), pyinfo.as_ptr(), pyinfo.len()
        );

    /// Answers an invitation with PMIX_GROUP_ACCEPT or PMIX_GROUP_DECLINE.
    group_join, group_join_nb(group: Str, leader: Option<StructArg<CProc>>, opt: u32, pyinfo: Infos)
        -> InfoResult = PMIx_Group_join_nb(
            group.as_ptr(), StructArg::or_null(&leader), opt, pyinfo.as_ptr(), pyinfo.len()
        );

    /// Leaves a group, which continues to exist for its other members.
    group_leave, group_leave_nb(group: Str, pyinfo: Infos) -> OpResult
        = PMIx_Group_leave_nb(group.as_ptr(), pyinfo.as_ptr(), pyinfo.len());

    /// Destructs a group, once every surviving member has called.
    group_destruct, group_destruct_nb(group: Str, pyinfo: Infos) -> OpResult
        = PMIx_Group_destruct_nb(group.as_ptr(), pyinfo.as_ptr(), pyinfo.len());
}
