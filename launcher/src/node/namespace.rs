//! Prepares a namespace on this node: finds its programs, and creates its directory and
//! environment.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    env,
    ffi::{OsStr, OsString},
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    rc::Rc,
};

use rustix::fs::{Access, access};
use wireup_host::rank_variables;
use wireup_topology::{CpuSet, VisibleGpu};
use wireup_types::{JobSpec, ProcId, Rank, Value, keys};

use super::{
    iof::LineLabels,
    mpirun_variables::{build_app_variables, build_rank_numbers},
    program::Program,
    session_dirs::SessionDirs,
};
use crate::{
    channel::{AppSpec, NamespaceSpec, NodeTarget, StartError},
    environment::{self, Variables},
    error::ErrorContext,
    hosts, library,
    placement::get_app_index,
};

/// This node's part of a [`NamespaceSpec`].
pub struct LocalNamespace {
    /// Includes the keys that only this node can supply.
    pub job: JobSpec,
    pub ranks: Vec<Rank>,
    /// The CPUs of each of `ranks`; absent or empty if a rank is not bound.
    pub cpu_sets: Vec<CpuSet>,
    /// The GPU of each of `ranks`; absent or `None` if a rank has none.
    pub gpus: Vec<Option<VisibleGpu>>,
    pub stdin_rank: Option<Rank>,
    /// The node rank of the first of `ranks`.
    pub first_node_rank: usize,
    pub labels: Option<Rc<LineLabels>>,
    pub merges_stderr: bool,
    pub stdout_is_terminal: bool,
    /// The programs that have local ranks, by their index in [`NamespaceSpec::apps`].
    apps: BTreeMap<usize, Program>,
    /// [`AppSpec::is_unbound`] of each program.
    unbound_apps: Vec<bool>,
}

impl LocalNamespace {
    /// Checks everything that can be checked in advance, so that no rank starts if one cannot.
    pub fn prepare(
        spec: &NamespaceSpec,
        target: &NodeTarget,
        session_dirs: &SessionDirs,
    ) -> Result<Self, StartError> {
        let app_starts = &spec.job.app_starts;
        let ranks: Vec<Rank> = spec.job.proc_map.ranks_on(target.node).collect();
        let preload_entry = library::create_preload_entry(session_dirs.iter_directories())?;
        let mut apps = BTreeMap::new();
        for index in ranks.iter().map(|&rank| get_app_index(app_starts, rank)) {
            if let Entry::Vacant(entry) = apps.entry(index) {
                let app = &spec.apps[index];
                let mut variables = environment::build_app_environment(
                    &spec.defaults,
                    &spec.environment,
                    &app.exports,
                    &preload_entry,
                    session_dirs.shm_directory(),
                );
                variables.extend(build_app_variables(spec, index, ranks.len()));
                entry.insert(resolve_app(app, variables)?);
            }
        }

        let directory = session_dirs.get_namespace_directory(&spec.job.namespace);
        fs::create_dir(&directory).context(format_args!("create {}", directory.display()))?;
        let mut job = spec.job.clone();
        let mut add_info = |rank, key: &str, value| job.info.push((rank, key.to_owned(), value));
        add_info(Rank::WILDCARD, keys::TMPDIR, to_string_value(session_dirs.temp_directory()));
        add_info(Rank::WILDCARD, keys::NSDIR, to_string_value(&directory));
        add_info(Rank::WILDCARD, keys::TDIR_RMCLEAN, true.into());
        // Open MPI treats the key's presence as true, and then yields whenever it waits.
        if spec.machine_rank_counts[target.node.0 as usize] > hosts::count_cpus() {
            add_info(Rank::WILDCARD, keys::NODE_OVERSUBSCRIBED, true.into());
        }
        // The first program supplies the job-level values. Local ranks of other programs get their
        // own, and so does each program's first rank, on any node, for the process table.
        let overrides = (ranks.iter().chain(app_starts))
            .map(|&rank| (rank, get_app_index(app_starts, rank)))
            .filter(|&(_, index)| index > 0);
        for (rank, index) in [(Rank::WILDCARD, 0)].into_iter().chain(overrides) {
            let app = &spec.apps[index];
            add_info(rank, keys::WDIR, to_string_value(&app.directory));
            add_info(rank, keys::APP_ARGV, to_string_value(app.argv.join(OsStr::new(" "))));
        }
        Ok(Self {
            job,
            ranks,
            cpu_sets: Vec::new(),
            gpus: Vec::new(),
            unbound_apps: spec.apps.iter().map(|app| app.is_unbound).collect(),
            stdin_rank: spec.stdin_rank,
            first_node_rank: 0,
            labels: LineLabels::new(spec, target),
            merges_stderr: spec.output_format.merge_stderr,
            stdout_is_terminal: spec.stdout_is_terminal,
            apps,
        })
    }

    /// Returns a variable of the program with index `app`, which must have local ranks.
    pub fn get_variable(&self, app: usize, name: &str) -> Option<String> {
        Some(String::from_utf8_lossy(self.apps[&app].get_variable(name)?).into_owned())
    }

    pub fn is_unbound(&self, rank: Rank) -> bool {
        self.unbound_apps[get_app_index(&self.job.app_starts, rank)]
    }

    /// Iterates over the local ranks.
    pub fn proc_ids(&self) -> impl Iterator<Item = ProcId> {
        self.ranks.iter().map(|&rank| ProcId { job: self.job.id, rank })
    }

    pub fn get_program(&self, local_rank: usize) -> &Program {
        &self.apps[&get_app_index(&self.job.app_starts, self.ranks[local_rank])]
    }

    /// Builds the variables that differ between ranks. The agent listens on `socket_name`.
    pub fn build_rank_variables(&self, local_rank: usize, socket_name: &str) -> Variables {
        let (job, rank) = (&self.job, self.ranks[local_rank]);
        let size = job.proc_map.size();
        let identity = (rank_variables(socket_name, &job.namespace, rank).into_iter())
            .chain(build_rank_numbers(rank.0, size, local_rank, self.ranks.len()))
            .chain([(
                "OMPI_COMM_WORLD_NODE_RANK",
                (self.first_node_rank + local_rank).to_string(),
            )]);
        let gpu =
            self.gpus.get(local_rank).into_iter().flatten().flat_map(|gpu| gpu.variables.clone());
        identity.chain(gpu).map(|(name, value)| (name.into(), value.into())).collect()
    }
}

/// Searches for the program as a shell does and then, like `mpirun`, in its working directory.
fn resolve_app(
    app: &AppSpec,
    mut variables: BTreeMap<OsString, OsString>,
) -> Result<Program, StartError> {
    let directory = PathBuf::from(&app.directory);
    access(directory.join("."), Access::EXEC_OK)
        .context(format_args!("enter {}", directory.display()))
        .map_err(|error| error.with_hint("choose a directory with --wdir"))?;
    variables.insert("PWD".into(), app.directory.clone());

    let name = &app.argv[0];
    let is_searched = !name.as_bytes().contains(&b'/');
    let lists = app.search_path.iter().chain(variables.get(OsStr::new("PATH")));
    let candidates: Vec<PathBuf> = (lists.filter(|_| is_searched).flat_map(env::split_paths))
        .chain([PathBuf::new()])
        .map(|entry| directory.join(entry).join(name))
        .filter(|path| !name.is_empty() && path.exists())
        .collect();
    let is_executable = |path: &&PathBuf| path.is_file() && access(*path, Access::EXEC_OK).is_ok();
    if let Some(path) = candidates.iter().find(is_executable) {
        let program = Program::new(path.clone(), &app.argv, directory, variables);
        return program.context(format_args!("run {}", path.display())).map_err(StartError::Exec);
    }
    let program = name.display().to_string();
    Err(match candidates.first() {
        Some(path) => StartError::NotExecutable { program, path: path.display().to_string() },
        None if is_searched => StartError::NotOnPath(program),
        None => StartError::NoSuchFile(program),
    })
}

fn to_string_value(text: impl AsRef<Path>) -> Value {
    Value::String(text.as_ref().as_os_str().as_bytes().into())
}
