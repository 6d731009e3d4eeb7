//! The variables with which Open MPI's `mpirun` describes a program and a rank. Wrapper scripts read them, and
//! Open MPI fills `MPI_INFO_ENV` from them.

use std::{ffi::OsString, iter, path::Path};

use wireup_types::{Rank, Value, keys};

use crate::channel::NamespaceSpec;

/// Returns the variables of the program at `app_index` in `spec`, on a node that has `local_size` of
/// the namespace's ranks.
pub fn build_app_variables(
    spec: &NamespaceSpec,
    app_index: usize,
    local_size: usize,
) -> impl Iterator<Item = (OsString, OsString)> {
    /// Linux refuses to start a program that has a variable of 128 KiB.
    const MAX_VALUE_BYTES: usize = 127 << 10;
    let (job, app) = (&spec.job, &spec.apps[app_index]);
    let size = job.proc_map.size();
    let universe_size = job.info.iter().find_map(|entry| match entry {
        (Rank::WILDCARD, key, Value::U32(count)) if key == keys::UNIV_SIZE => Some(*count),
        _ => None,
    });
    let starts = Vec::from_iter(job.app_starts.iter().map(|rank| rank.0));
    let ends = starts.iter().skip(1).chain([&size]);
    let sizes = Vec::from_iter(iter::zip(&starts, ends).map(|(start, end)| end - start));
    let join_numbers =
        |numbers: &[u32]| Vec::from_iter(numbers.iter().map(u32::to_string)).join(" ");
    let variables: [(_, OsString); _] = [
        ("OMPI_WORLD_SIZE", size.to_string().into()),
        ("OMPI_WORLD_LOCAL_SIZE", local_size.to_string().into()),
        ("OMPI_UNIVERSE_SIZE", universe_size.unwrap_or(size).to_string().into()),
        ("OMPI_NUM_APP_CTX", starts.len().to_string().into()),
        ("OMPI_FIRST_RANKS", join_numbers(&starts).into()),
        ("OMPI_APP_CTX_NUM_PROCS", join_numbers(&sizes).into()),
        ("OMPI_COMMAND", Path::new(&app.argv[0]).file_name().unwrap_or_default().into()),
        ("OMPI_ARGV", app.argv[1..].join(" ".as_ref())),
        ("OMPI_MCA_num_procs", size.to_string().into()),
        ("OMPI_MCA_initial_wdir", app.directory.clone()),
    ];
    (variables.into_iter().filter(|(_, value)| value.len() <= MAX_VALUE_BYTES))
        .map(|(name, value)| (name.into(), value))
}

/// Builds the variables that wrapper scripts written for `mpirun` read, for example to choose a
/// GPU, and those that MPICH's `mpiexec` sets.
pub fn build_rank_numbers(
    rank: u32,
    size: u32,
    local_rank: usize,
    local_size: usize,
) -> [(&'static str, String); 8] {
    [
        ("PMI_RANK", rank.to_string()),
        ("PMI_SIZE", size.to_string()),
        ("MPI_LOCALRANKID", local_rank.to_string()),
        ("MPI_LOCALNRANKS", local_size.to_string()),
        ("OMPI_COMM_WORLD_RANK", rank.to_string()),
        ("OMPI_COMM_WORLD_SIZE", size.to_string()),
        ("OMPI_COMM_WORLD_LOCAL_RANK", local_rank.to_string()),
        ("OMPI_COMM_WORLD_LOCAL_SIZE", local_size.to_string()),
    ]
}
