//! The files that receive the ranks' output. The launcher writes them, so that the hosts need no
//! shared file system and several ranks can share a file.

use std::{
    collections::{HashMap, HashSet},
    ffi::OsString,
    fs::{self, File},
    io::{self, Write},
    os::unix::{ffi::OsStringExt, fs::OpenOptionsExt},
    path::{Path, PathBuf},
    time::Instant,
};

use wireup_types::{NodeId, ProcId};

use crate::{
    channel::Stream,
    output::{OutputOptions, StreamSource},
    plan::LaunchPlan,
};

/// Creates each file when it first receives output.
pub struct OutputFiles {
    options: OutputOptions,
    hostnames: Vec<String>,
    rank_count: u32,
    start_time: Instant,
    /// The files that this job has truncated.
    created_paths: HashSet<PathBuf>,
    open_files: HashMap<PathBuf, File>,
}

impl OutputFiles {
    /// How many files are open at once. A job may have more ranks than the launcher has descriptors.
    pub const MAX_DESCRIPTORS: usize = 64;

    /// Returns `None` if `plan` has no output file.
    pub fn new(plan: &LaunchPlan) -> Option<Self> {
        let options = &plan.output;
        (options.stdout_file.is_some() || options.stderr_file.is_some()).then(|| Self {
            options: options.clone(),
            hostnames: plan.placement.nodes.iter().map(|node| node.name.clone()).collect(),
            rank_count: plan.placement.rank_count(),
            start_time: Instant::now(),
            created_paths: HashSet::new(),
            open_files: HashMap::new(),
        })
    }

    /// Appends `bytes` to the file of `stream`, if it has one. Returns whether the console must
    /// receive them too.
    pub fn write(
        &mut self,
        node: NodeId,
        id: ProcId,
        stream: Stream,
        bytes: &[u8],
    ) -> io::Result<bool> {
        let pattern = match stream {
            Stream::Stdout => &self.options.stdout_file,
            Stream::Stderr => &self.options.stderr_file,
        };
        let Some(pattern) = pattern else { return Ok(true) };
        let path = PathBuf::from(OsString::from_vec(pattern.expand(&StreamSource {
            id,
            stream,
            node,
            hostname: &self.hostnames[node.0 as usize],
            rank_count: self.rank_count,
            elapsed: self.start_time.elapsed(),
        })));
        (self.open_file(&path).and_then(|mut file| file.write_all(bytes))).map_err(|error| {
            io::Error::new(error.kind(), format!("{}: {error}", path.display()))
        })?;
        Ok(self.options.copy_to_console)
    }

    fn open_file(&mut self, path: &Path) -> io::Result<&File> {
        if !self.open_files.contains_key(path) {
            if self.open_files.len() == Self::MAX_DESCRIPTORS {
                self.open_files.clear();
            }
            let is_new = self.created_paths.insert(path.into());
            if is_new && let Some(directory) = path.parent() {
                fs::create_dir_all(directory)?;
            }
            // `OpenOptions::append` cannot be combined with `truncate`.
            let mut options = File::options();
            options.write(true).create(true).truncate(is_new).custom_flags(libc::O_APPEND);
            self.open_files.insert(path.into(), options.open(path)?);
        }
        Ok(&self.open_files[path])
    }
}
