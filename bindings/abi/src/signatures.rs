//! The C signatures of the functions that Rust code calls in `libpmix.so.2`.
//!
//! The Python module generates its function table from [`with_signatures`](crate::with_signatures),
//! and the library checks its definitions against the same list at compile time.

pub use std::ffi::{c_char, c_int, c_uint};

pub use wireup_types::Status;

pub use crate::{
    boundary::Context,
    callbacks::*,
    heap::{Argv, Bytes, MallocString},
    module::Module,
    types::{
        CInfo, CProc, CValue,
        hwloc::{CCpuset, CTopology},
        records::{App, Query},
    },
};

/// Invokes the macro `$consumer` with one row for each function: `name(arguments) -> result;`.
///
/// `=> Callback` after the arguments stands for two more: `cbfunc`, of that type from
/// [`callbacks`](crate::callbacks), and `cbdata`. The caller must import `signatures::*`.
#[macro_export]
macro_rules! with_signatures {
    ($consumer:ident) => {
        $consumer! {
            PMIx_Init(*mut CProc, *const CInfo, usize) -> Status;
            PMIx_Finalize(*const CInfo, usize) -> Status;
            PMIx_Abort(c_int, *const c_char, *const CProc, usize) -> Status;
            PMIx_Get_version() -> *const c_char;
            wireup_set_inline_wait(u32) -> ();

            PMIx_tool_init(*mut CProc, *const CInfo, usize) -> Status;
            PMIx_tool_finalize() -> Status;
            PMIx_tool_attach_to_server(*mut CProc, *mut CProc, *const CInfo, usize) -> Status;
            PMIx_tool_set_server(*const CProc, *const CInfo, usize) -> Status;
            PMIx_tool_disconnect(*const CProc) -> Status;
            PMIx_tool_is_connected() -> bool;
            PMIx_tool_get_servers(*mut *mut CProc, *mut usize) -> Status;

            PMIx_IOF_pull(
                *const CProc, usize, *const CInfo, usize, u16, Option<IofCbFunc>, Option<HdlrRegCbFunc>, Context
            ) -> Status;
            PMIx_IOF_deregister(usize, *const CInfo, usize => OpCbFunc) -> Status;
            PMIx_IOF_push(*const CProc, usize, *const Bytes, *const CInfo, usize => OpCbFunc) -> Status;

            PMIx_server_init(*const Module, *const CInfo, usize) -> Status;
            PMIx_server_finalize() -> Status;
            PMIx_generate_regex(*const c_char, *mut MallocString) -> Status;
            PMIx_generate_ppn(*const c_char, *mut MallocString) -> Status;
            PMIx_server_register_nspace(*const c_char, c_int, *const CInfo, usize => OpCbFunc) -> Status;
            PMIx_server_deregister_nspace(*const c_char => OpCbFunc) -> ();
            PMIx_server_register_client(*const CProc, u32, u32, usize => OpCbFunc) -> Status;
            PMIx_server_deregister_client(*const CProc => OpCbFunc) -> ();
            PMIx_server_setup_fork(*const CProc, *mut Argv) -> Status;
            PMIx_server_dmodex_request(*const CProc => DmodexResponseFn) -> Status;
            PMIx_server_setup_application(*const c_char, *const CInfo, usize => SetupApplicationCbFunc) -> Status;
            PMIx_server_setup_local_support(*const c_char, *const CInfo, usize => OpCbFunc) -> Status;
            PMIx_server_register_resources(*const CInfo, usize => OpCbFunc) -> Status;
            PMIx_server_deregister_resources(*const CInfo, usize => OpCbFunc) -> Status;
            PMIx_server_collect_inventory(*const CInfo, usize => InfoCbFunc) -> Status;
            PMIx_server_deliver_inventory(*const CInfo, usize, *const CInfo, usize => OpCbFunc) -> Status;
            PMIx_server_define_process_set(*const CProc, usize, *const c_char) -> Status;
            PMIx_server_delete_process_set(*const c_char) -> Status;
            PMIx_server_IOF_deliver(*const CProc, u16, *const Bytes, *const CInfo, usize => OpCbFunc) -> Status;

            PMIx_Put(u8, *const c_char, *const CValue) -> Status;
            PMIx_Commit() -> Status;
            PMIx_Store_internal(*const CProc, *const c_char, *const CValue) -> Status;
            PMIx_Get(*const CProc, *const c_char, *const CInfo, usize, *mut *mut CValue) -> Status;
            PMIx_Get_nb(*const CProc, *const c_char, *const CInfo, usize => ValueCbFunc) -> Status;
            PMIx_Fence_nb(*const CProc, usize, *const CInfo, usize => OpCbFunc) -> Status;
            PMIx_Resolve_peers(*const c_char, *const c_char, *mut *mut CProc, *mut usize) -> Status;
            PMIx_Resolve_nodes(*const c_char, *mut MallocString) -> Status;

            PMIx_Group_construct_nb(
                *const c_char, *const CProc, usize, *const CInfo, usize => InfoCbFunc
            ) -> Status;
            PMIx_Group_invite_nb(
                *const c_char, *const CProc, usize, *const CInfo, usize => InfoCbFunc
            ) -> Status;
            PMIx_Group_join_nb(
                *const c_char, *const CProc, c_uint, *const CInfo, usize => InfoCbFunc
            ) -> Status;
            PMIx_Group_leave_nb(*const c_char, *const CInfo, usize => OpCbFunc) -> Status;
            PMIx_Group_destruct_nb(*const c_char, *const CInfo, usize => OpCbFunc) -> Status;

            PMIx_Register_event_handler(
                *const Status, usize, *const CInfo, usize,
                Option<NotificationFn>, Option<HdlrRegCbFunc>, Context
            ) -> Status;
            PMIx_Deregister_event_handler(usize => OpCbFunc) -> Status;
            PMIx_Notify_event(c_int, *const CProc, u8, *const CInfo, usize => OpCbFunc) -> Status;

            PMIx_Publish_nb(*const CInfo, usize => OpCbFunc) -> Status;
            PMIx_Lookup_nb(*const MallocString, *const CInfo, usize => LookupCbFunc) -> Status;
            PMIx_Unpublish_nb(*const MallocString, *const CInfo, usize => OpCbFunc) -> Status;
            PMIx_Spawn_nb(*const CInfo, usize, *const App, usize => SpawnCbFunc) -> Status;
            PMIx_Connect_nb(*const CProc, usize, *const CInfo, usize => OpCbFunc) -> Status;
            PMIx_Disconnect_nb(*const CProc, usize, *const CInfo, usize => OpCbFunc) -> Status;
            PMIx_Query_info_nb(*const Query, usize => InfoCbFunc) -> Status;
            PMIx_Log_nb(*const CInfo, usize, *const CInfo, usize => OpCbFunc) -> Status;
            PMIx_Job_control_nb(*const CProc, usize, *const CInfo, usize => InfoCbFunc) -> Status;
            PMIx_Get_credential_nb(*const CInfo, usize => CredentialCbFunc) -> Status;
            PMIx_Validate_credential_nb(
                *const Bytes, *const CInfo, usize => ValidationCbFunc
            ) -> Status;

            PMIx_Load_topology(*mut CTopology) -> Status;
            PMIx_Topology_destruct(*mut CTopology) -> ();
            PMIx_Get_cpuset(*mut CCpuset, u8) -> Status;
            PMIx_Parse_cpuset_string(*const c_char, *mut CCpuset) -> Status;
            PMIx_Get_relative_locality(*const c_char, *const c_char, *mut u16) -> Status;
            PMIx_Compute_distances_nb(
                *const CTopology, *const CCpuset, *const CInfo, usize => DeviceDistCbFunc
            ) -> Status;

            PMIx_Error_string(c_int) -> *const c_char;
            PMIx_Error_code(*const c_char) -> Status;
            PMIx_Data_type_string(u16) -> *const c_char;
            PMIx_Scope_string(u8) -> *const c_char;
            PMIx_Data_range_string(u8) -> *const c_char;
            PMIx_Persistence_string(u8) -> *const c_char;
            PMIx_Proc_state_string(u8) -> *const c_char;
            PMIx_Job_state_string(u8) -> *const c_char;
            PMIx_Device_type_string(u64) -> *const c_char;
            PMIx_Get_attribute_string(*const c_char) -> *const c_char;
            PMIx_Get_attribute_name(*const c_char) -> *const c_char;
        }
    };
}
