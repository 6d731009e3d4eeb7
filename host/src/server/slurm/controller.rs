//! Asks slurmctld about a step, through the Slurm library that slurmstepd has loaded.

#![allow(unsafe_code, reason = "Slurm's API is a C library that is found at run time")]

use std::{
    ffi::{CStr, c_char, c_int, c_long},
    io, ptr,
};

use libloading::os::unix::Library;

/// `SHOW_ALL | SHOW_LOCAL`: includes hidden partitions, and asks no other cluster.
const SHOW_FLAGS: u16 = 0x11;
const NO_VAL: u32 = 0xffff_fffe;
const ESLURM_INVALID_JOB_ID: i32 = 2017;
/// From this API version on (Slurm 25.11), `slurm_get_job_steps` takes a [`StepId`].
const FIRST_API_WITH_STEP_ID: c_long = 44;

/// `slurm_step_id_t`, from Slurm 24.11 on.
#[repr(C)]
struct StepId {
    sluid: u64,
    job_id: u32,
    heterogeneous_component: u32,
    step_id: u32,
}

/// The start of `job_step_info_response_msg_t`.
#[repr(C)]
struct Response {
    last_update: libc::time_t,
    step_count: u32,
    steps: *const u8,
}

/// Why the command line of a step is not known.
#[derive(Debug, thiserror::Error)]
pub enum QueryError {
    #[error("this release of Slurm is not supported")]
    Unsupported,
    #[error("the step has ended")]
    StepEnded,
    #[error("slurmctld has not answered (Slurm error {0})")]
    Failed(i32),
}

impl From<libloading::Error> for QueryError {
    fn from(_: libloading::Error) -> Self {
        Self::Unsupported
    }
}

/// Returns the offset of `submit_line` in `job_step_info_t`, on a 64-bit target.
fn get_submit_line_offset(api_version: c_long) -> Option<usize> {
    match api_version {
        37..=41 => Some(176), // 21.08 to 24.05
        42 => Some(184),      // 24.11
        43 | 44 => Some(224), // 25.05 and 25.11
        45 => Some(232),      // 26.05
        46 => Some(256),      // 26.11
        _ => None,
    }
}

/// Returns the `srun` command line of the step whose namespace is `slurm.pmix.JOB.STEP`. It blocks
/// for one request to slurmctld.
pub fn query_submit_line(namespace: &str) -> Result<String, QueryError> {
    let mut ids = namespace.rsplit('.').map(str::parse::<u32>);
    let (Some(Ok(step_id)), Some(Ok(job_id))) = (ids.next(), ids.next()) else {
        return Err(QueryError::Unsupported);
    };
    let slurm = Library::this();
    // SAFETY: each signature and the offset are those of `slurm.h` in that API version, which fixes
    // them. The response is read before it is freed.
    unsafe {
        let api_version =
            slurm.get::<unsafe extern "C" fn() -> c_long>("slurm_api_version")?() >> 16;
        let offset = get_submit_line_offset(api_version).filter(|_| usize::BITS == 64);
        let offset = offset.ok_or(QueryError::Unsupported)?;
        let free_response = slurm
            .get::<unsafe extern "C" fn(*mut Response)>("slurm_free_job_step_info_response_msg")?;
        let mut response = ptr::null_mut::<Response>();
        let status = if api_version < FIRST_API_WITH_STEP_ID {
            type GetSteps =
                unsafe extern "C" fn(libc::time_t, u32, u32, *mut *mut Response, u16) -> c_int;
            slurm.get::<GetSteps>("slurm_get_job_steps")?(
                0,
                job_id,
                step_id,
                &raw mut response,
                SHOW_FLAGS,
            )
        } else {
            type GetSteps = unsafe extern "C" fn(*mut StepId, *mut *mut Response, u16) -> c_int;
            let mut id = StepId { sluid: 0, job_id, heterogeneous_component: NO_VAL, step_id };
            slurm.get::<GetSteps>("slurm_get_job_steps")?(
                &raw mut id,
                &raw mut response,
                SHOW_FLAGS,
            )
        };
        let Some(steps) = response.as_ref().filter(|_| status == 0) else {
            return Err(match io::Error::last_os_error().raw_os_error().unwrap_or_default() {
                ESLURM_INVALID_JOB_ID => QueryError::StepEnded,
                code => QueryError::Failed(code),
            });
        };
        let submit_line = (steps.step_count > 0).then(|| {
            let text = steps.steps.add(offset).cast::<*const c_char>().read();
            if text.is_null() {
                String::new()
            } else {
                CStr::from_ptr(text).to_string_lossy().into()
            }
        });
        free_response(response);
        submit_line.ok_or(QueryError::StepEnded)
    }
}
