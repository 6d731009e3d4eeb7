//! Unsupported functions. They are exported so that programs load, and fail when called.
//!
//! They read no arguments, so under C's calling convention one signature serves them all.

use wireup_types::Status;

macro_rules! unsupported {
    ($(-> $type:ty = $result:expr => { $($name:ident)* })*) => {$($(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $type {
            $result
        }
    )*)*};
}

unsupported! {
    -> Status = Status::ERR_NOT_SUPPORTED => {
        PMIx_Session_control
        PMIx_Allocation_request PMIx_Allocation_request_nb
        PMIx_Resource_block PMIx_Resource_block_nb
        PMIx_Value_get_size PMIx_Info_get_size

        PMIx_Fabric_register PMIx_Fabric_register_nb PMIx_Fabric_update PMIx_Fabric_update_nb
        PMIx_Fabric_deregister PMIx_Fabric_deregister_nb

        PMIx_server_IOF_flow_control
        PMIx_server_collect_job_info
        PMIx_server_generate_cpuset PMIx_Register_attributes

        PMIx_tool_connect_to_server
        PMIx_tool_set_server_module
    }
    -> bool = false => { PMIx_Data_compress PMIx_Data_decompress }
}

/// OpenPMIx's NULL-terminated list of plugin frameworks. Open MPI reads it to classify its MCA
/// parameters.
#[unsafe(export_name = "pmix_framework_names")]
static FRAMEWORK_NAMES: [Option<&std::ffi::c_char>; 1] = [None];
