//! The environment of a rank.
//!
//! It is built in layers, each overriding the previous: wireup's defaults; the node's environment;
//! the launcher's, without its host-specific variables; the user's `-x`; and wireup's own variables.

use std::{
    collections::BTreeMap,
    env,
    ffi::{OsStr, OsString},
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::Path,
};

use wireup_sys::rank_environment::{
    DEFAULTS_SEPARATOR, DEFAULTS_VARIABLE, remove_preloaded_library,
};

use crate::open_mpi_parameters;

/// The variable that lists the libraries to preload.
pub const PRELOAD_VARIABLE: &str = "LD_PRELOAD";

/// Names and values of environment variables.
pub type Variables = Vec<(OsString, OsString)>;

/// Another launcher or an Open MPI singleton sets these, and they would connect a rank to its server.
const NOT_INHERITED: &[&str] = &[
    "OMPI_APP_CTX_NUM_PROCS",
    "OMPI_MCA_ess_base_*",
    "OMPI_MCA_orte_ess_*",
    "OMPI_MCA_orte_hnp_uri",
    "OMPI_MCA_orte_launch",
    "OMPI_MCA_orte_local_daemon_uri",
    "ORTE_SCHIZO_DETECTION",
    "PMIX_*",
    "PMI_*",
];

/// Open MPI 4 leaves these in a singleton's environment. Other values of the variables are the user's.
const SINGLETON_ASSIGNMENTS: [(&str, &str); 2] =
    [("OMPI_MCA_ess", "singleton"), ("OMPI_MCA_pmix", "isolated")];

/// These describe one machine or one login, and are wrong on any other.
const NOT_FORWARDED: &[&str] = &[
    "DBUS_SESSION_BUS_ADDRESS",
    "DISPLAY",
    "HOST",
    "HOSTNAME",
    "KRB5CCNAME",
    "SSH_*",
    "TMPDIR",
    "XAUTHORITY",
    "XDG_RUNTIME_DIR",
    "XDG_SESSION_*",
];

/// srun reads these as options. They describe the user's tasks, and would restrict the node daemon
/// to one rank's CPUs and devices, redirect or alter its streams, or conflict with wireup's flags.
const SRUN_OPTIONS: &[&str] = &[
    "SLURM_ARBITRARY_NODELIST",
    "SLURM_BCAST",
    "SLURM_CPUS_PER_*",
    "SLURM_DEBUG",
    "SLURM_DISTRIBUTION",
    "SLURM_EXACT",
    "SLURM_EXCLUSIVE",
    "SLURM_GPUS",
    "SLURM_GPUS_PER_*",
    "SLURM_GPU_BIND",
    "SLURM_LABELIO",
    "SLURM_MEM_BIND",
    "SLURM_NTASKS_PER_*",
    "SLURM_SRUN_MULTI",
    "SLURM_STD*",
    "SLURM_TRES_BIND",
    "SLURM_TRES_PER_TASK",
    "SRUN_CPUS_PER_TASK",
    "SRUN_ERROR",
    "SRUN_INPUT",
    "SRUN_OUTPUT",
];

const CONSTANT_DEFAULTS: [(&str, &str); 4] = [
    // Without these, Open MPI 4 runs as N singletons under a launcher that it does not know.
    ("OMPI_MCA_ess", "pmi"),
    ("OMPI_MCA_schizo", "^orte"),
    // MPICH 5 fails if both PMI-1 and PMIx are available and this is unset.
    ("MPIR_CVAR_PMI_VERSION", "1"),
    // The library supplies this option too, unless the program defines `__asan_default_options`.
    ("ASAN_OPTIONS", "verify_asan_link_order=0"),
];

/// Open MPI accepts either of these, but not both.
const TCP_INTERFACE_FILTERS: [&str; 2] =
    ["OMPI_MCA_btl_tcp_if_include", "OMPI_MCA_btl_tcp_if_exclude"];

/// The directories of Open MPI's shared-memory backing files, which a killed rank does not remove.
const OPEN_MPI_BACKING_DIRECTORIES: [&str; 4] = [
    "OMPI_MCA_btl_vader_backing_directory",
    "OMPI_MCA_osc_rdma_backing_directory",
    "OMPI_MCA_osc_sm_backing_directory",
    "OMPI_MCA_osc_ucx_backing_directory",
];

fn matches_any(patterns: &[&str], name: &OsStr) -> bool {
    patterns.iter().any(|pattern| match pattern.strip_suffix('*') {
        Some(prefix) => name.as_bytes().starts_with(prefix.as_bytes()),
        None => name == *pattern,
    })
}

fn is_inheritable(name: &OsStr, value: &OsStr) -> bool {
    !matches_any(NOT_INHERITED, name)
        && !SINGLETON_ASSIGNMENTS
            .iter()
            .any(|assignment| name == assignment.0 && value == assignment.1)
}

/// Returns the part of this process's environment that is forwarded to other machines.
pub fn get_forwarded_variables() -> Variables {
    env::vars_os().filter(|(name, _)| !matches_any(NOT_FORWARDED, name)).collect()
}

/// Returns the part of this process's environment that is hidden from srun, which therefore cannot
/// forward it.
pub fn get_srun_options() -> Variables {
    env::vars_os().filter(|(name, _)| matches_any(SRUN_OPTIONS, name)).collect()
}

/// Returns the defaults that all namespaces of a job share. `job_key` is a random number.
pub fn build_job_defaults(job_key: u128, is_single_machine: bool) -> Variables {
    // Omni-Path delivers messages only between processes that have the same key.
    let key = format!("{:016x}-{:016x}", job_key >> 64, job_key as u64);
    let mut defaults = vec![("OMPI_MCA_orte_precondition_transports".into(), key.into())];
    // Open MPI's TCP transport excludes loopback, and may find no other route between two local
    // nodes or namespaces.
    if is_single_machine {
        defaults.push((TCP_INTERFACE_FILTERS[0].into(), "lo".into()));
    }
    defaults
}

/// Returns the entries of `list`, a value of `LD_PRELOAD`, that are not libpmix.
pub fn get_user_preload(list: &OsStr) -> Option<OsString> {
    let mut list = list.as_bytes().to_vec();
    let length = remove_preloaded_library(&mut list);
    list.truncate(length);
    (length > 0).then(|| OsString::from_vec(list))
}

/// Builds the environment that all local ranks of one program share.
pub fn build_app_environment(
    job_defaults: &Variables,
    forwarded: &Variables,
    exports: &Variables,
    preload_entry: &Path,
    shm_directory: Option<&Path>,
) -> BTreeMap<OsString, OsString> {
    let inherited = env::vars_os().chain(forwarded.iter().cloned());
    let mut variables: BTreeMap<_, _> =
        inherited.filter(|(name, value)| is_inheritable(name, value)).collect();
    if exports.iter().any(|(name, _)| name == TCP_INTERFACE_FILTERS[1]) {
        variables.remove(OsStr::new(TCP_INTERFACE_FILTERS[0]));
    }
    variables.extend(exports.iter().cloned());

    let mut defaults = job_defaults.clone();
    defaults.extend(CONSTANT_DEFAULTS.map(|(name, value)| (name.into(), value.into())));
    if let Some(directory) = shm_directory {
        defaults.extend(OPEN_MPI_BACKING_DIRECTORIES.map(|name| (name.into(), directory.into())));
    }
    defaults.retain(|(name, _)| {
        let is_conflicting = name == TCP_INTERFACE_FILTERS[0]
            && open_mpi_parameters::is_any_set(
                &["btl_tcp_if_include", "btl_tcp_if_exclude"],
                &variables,
            );
        !is_conflicting && !variables.contains_key(name)
    });
    let assignments: Vec<_> = defaults
        .iter()
        .map(|(name, value)| [name.as_bytes(), b"=", value.as_bytes()].concat())
        .collect();
    variables.insert(
        DEFAULTS_VARIABLE.into(),
        OsString::from_vec(assignments.join(&DEFAULTS_SEPARATOR)),
    );
    variables.extend(defaults);

    let mut preload = OsString::from(preload_entry);
    if let Some(user_preload) =
        variables.get(OsStr::new(PRELOAD_VARIABLE)).and_then(|list| get_user_preload(list))
    {
        preload.extend([OsStr::new(":"), &user_preload]);
    }
    variables.insert(PRELOAD_VARIABLE.into(), preload);
    variables
}
