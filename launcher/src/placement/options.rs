//! The mapping and binding options as the user wrote them, in the syntax of Open MPI and MPICH.

use std::path::PathBuf;

use wireup_topology::{CpuSelection, IndexList, Level, ParseSelectionError, Target};

use super::Placement;

/// The launcher whose behavior applies where the options are silent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MappingDefaults {
    /// Ranks are unbound, and a host without a slot count accepts any number of them.
    #[default]
    Wireup,
    /// Open MPI 5: a host without a slot count has a slot for each core, and ranks are bound.
    OpenMpi,
    /// MPICH's Hydra: ranks are unbound, and the host list repeats until all ranks are placed.
    Hydra,
}

/// How ranks are numbered after they have been mapped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RankBy {
    /// Host by host, in the order of mapping.
    #[default]
    Slot,
    /// One rank of each host in turn.
    Node,
    /// Object by object.
    Fill,
    /// One rank of each object of each host in turn.
    Span,
}

/// The first part of `--map-by`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum MapPolicy {
    Slot,
    Node,
    /// One rank for each entry of the host list.
    Sequence,
    Object(Target),
    RanksPerObject(u32, Target),
}

/// The first part of `--bind-to`.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum BindPolicy {
    None,
    Object(Level),
    /// Hydra's `LEVEL:N`.
    Objects(Level, u32),
    /// Hydra's `user:LIST`, by local rank.
    Listed(Vec<Option<CpuSelection>>),
}

/// Everything that the user may say about mapping, ranking and binding.
#[derive(Clone, Debug, Default)]
pub struct MappingOptions {
    /// What applies where the other fields are unset.
    pub defaults: MappingDefaults,
    /// The maximum number of each program's ranks on one host.
    pub ranks_per_node: Option<u32>,
    /// The number of cores or hardware threads of each rank.
    pub cpus_per_rank: Option<u32>,
    /// The logical indices of the only cores or hardware threads that ranks may use.
    pub cpu_list: Option<IndexList>,
    /// The file that gives each rank's host and CPUs.
    pub rankfile: Option<PathBuf>,
    /// How ranks are numbered.
    pub rank_by: Option<RankBy>,
    /// Any host may receive more ranks than it has slots.
    pub oversubscribe: bool,
    /// The launcher's own host receives no rank.
    pub excludes_this_machine: bool,
    /// CPUs are counted in hardware threads instead of cores.
    pub counts_hardware_threads: bool,
    /// A host whose slots are its CPUs has one for each hardware thread.
    pub counts_threads_as_slots: bool,
    /// Each rank is assigned a GPU and an adapter.
    pub assigns_gpus: bool,
    /// The ranks' OpenMP runtime binds its threads, starting at the first CPU that it is allowed.
    pub has_openmp_binding: bool,
    /// Each rank's CPUs are printed.
    pub report: bool,
    pub(super) map: Option<MapPolicy>,
    pub(super) bind: Option<BindPolicy>,
    /// The objects of all hosts are filled evenly.
    pub(super) spans_hosts: bool,
    /// Each rank gets the next element of `cpu_list`.
    pub(super) is_ordered: bool,
    pub(super) allows_overload: Option<bool>,
    /// A host that cannot load hwloc leaves its ranks unbound.
    pub(super) is_binding_optional: bool,
}

/// The value of `--map-by` or `--bind-to` is invalid.
#[derive(Debug, thiserror::Error)]
pub enum OptionError {
    /// A word is unknown.
    #[error("{word:?} is not supported; expected {expected}")]
    Unknown {
        /// The word as the user wrote it.
        word: String,
        /// The words that are valid in its position.
        expected: &'static str,
    },
    /// A list of CPUs is malformed.
    #[error(transparent)]
    List(#[from] ParseSelectionError),
}

const MAP_POLICIES: &str = "slot, node, hwthread, core, l1cache, l2cache, l3cache, numa, package, \
    gpu, ppr:N:OBJECT, pe-list=LIST, rankfile:file=PATH or seq";
const MAP_QUALIFIERS: &str =
    "PE=N, span, oversubscribe, nooversubscribe, nolocal, hwtcpus, corecpus or ordered";
const ABBREVIATED_QUALIFIERS: [&str; 7] =
    ["span", "oversubscribe", "nooversubscribe", "nolocal", "hwtcpus", "corecpus", "ordered"];
const BIND_POLICIES: &str =
    "none, hwthread, core, l1cache, l2cache, l3cache, numa, package or user:LIST";
const BIND_QUALIFIERS: &str = "a count, overload-allowed, no-overload, if-supported or report";

impl MappingOptions {
    /// Applies a value of `--map-by`. Its policy replaces an earlier one, and its qualifiers add to
    /// the earlier ones.
    pub fn apply_map_by(&mut self, text: &str) -> Result<(), OptionError> {
        let mut words = text.split(':');
        let policy = words.next().unwrap_or_default();
        let is_rankfile = policy.eq_ignore_ascii_case("rankfile");
        match split_value(policy) {
            (name, None) if name.is_empty() || is_rankfile => {}
            (name, Some(list)) if name == "pe-list" => self.cpu_list = Some(list.parse()?),
            (name, None) if name == "ppr" => {
                let count = parse_count(words.next().unwrap_or_default())?;
                let object = words.next().unwrap_or_default();
                let target = parse_target(&object.to_ascii_lowercase())
                    .ok_or_else(|| reject_word(object, "node, a level such as package, or gpu"))?;
                self.map = Some(MapPolicy::RanksPerObject(count, target));
            }
            (name, None) if name == "slot" => self.map = Some(MapPolicy::Slot),
            (name, None) if name == "node" => self.map = Some(MapPolicy::Node),
            (name, None) if name == "seq" => self.map = Some(MapPolicy::Sequence),
            (name, value) => {
                let target = parse_target(&name).filter(|_| value.is_none());
                let target = target.ok_or_else(|| reject_word(policy, MAP_POLICIES))?;
                self.map = Some(MapPolicy::Object(target));
            }
        }
        let mut has_file = false;
        // Open MPI 4 separates qualifiers with commas.
        for word in words.flat_map(|word| word.split(|c| c == ',' && !is_rankfile)) {
            let (name, value) = split_value(word);
            match (expand_abbreviation(&name, &ABBREVIATED_QUALIFIERS), value) {
                ("pe", Some(count)) => self.cpus_per_rank = Some(parse_count(count)?),
                ("file", Some(path)) if is_rankfile => {
                    (self.rankfile, has_file) = (Some(path.into()), true);
                }
                ("span", None) => self.spans_hosts = true,
                ("oversubscribe", None) => self.oversubscribe = true,
                ("nooversubscribe", None) => self.oversubscribe = false,
                ("nolocal", None) => self.excludes_this_machine = true,
                ("hwtcpus", None) => self.counts_hardware_threads = true,
                ("corecpus", None) => self.counts_hardware_threads = false,
                ("ordered", None) => self.is_ordered = true,
                // Spawned ranks always inherit the binding.
                ("inherit" | "", None) => {}
                _ => return Err(reject_word(word, MAP_QUALIFIERS)),
            }
        }
        match is_rankfile && !has_file {
            true => Err(reject_word(text, "rankfile:file=PATH")),
            false => Ok(()),
        }
    }

    /// Applies a value of `--bind-to`, in the same way as [`apply_map_by`](Self::apply_map_by).
    pub fn apply_bind_to(&mut self, text: &str) -> Result<(), OptionError> {
        let text = text.to_ascii_lowercase();
        let (policy, qualifiers) = text.split_once(':').unwrap_or((&text, ""));
        let level = parse_level(policy);
        match (policy, level) {
            // Open MPI 4 has `cpu-list:ordered`.
            ("" | "cpu-list", _) => {}
            ("none", _) => self.bind = Some(BindPolicy::None),
            ("user", _) => {
                self.bind = Some(BindPolicy::Listed(parse_user_binding(qualifiers)?));
                return Ok(());
            }
            (_, Some(level)) => self.bind = Some(BindPolicy::Object(level)),
            (_, None) => return Err(reject_word(policy, BIND_POLICIES)),
        }
        for word in qualifiers.split([':', ',']).filter(|word| !word.is_empty()) {
            match (word, level.zip(parse_count(word).ok())) {
                ("overload-allowed" | "overload", _) => self.allows_overload = Some(true),
                ("no-overload", _) => self.allows_overload = Some(false),
                ("if-supported", _) => self.is_binding_optional = true,
                ("report", _) => self.report = true,
                ("ordered", _) => self.is_ordered = true,
                (_, Some((level, count))) => self.bind = Some(BindPolicy::Objects(level, count)),
                (_, None) => return Err(reject_word(word, BIND_QUALIFIERS)),
            }
        }
        Ok(())
    }
}

fn reject_word(word: &str, expected: &'static str) -> OptionError {
    OptionError::Unknown { word: word.into(), expected }
}

/// Splits `NAME=VALUE`, and converts the name to lower case.
fn split_value(word: &str) -> (String, Option<&str>) {
    let (name, value) =
        word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value)));
    (name.to_ascii_lowercase(), value)
}

/// Returns the only one of `names` that starts with `word`, or else `word`.
fn expand_abbreviation<'a>(word: &'a str, names: &[&'a str]) -> &'a str {
    match Vec::from_iter(names.iter().filter(|name| word.len() > 1 && name.starts_with(word)))[..] {
        [name] => name,
        _ => word,
    }
}

fn parse_count(word: &str) -> Result<u32, OptionError> {
    let count =
        word.parse().ok().filter(|count| (1..=Placement::MAX_RANKS_PER_NODE).contains(count));
    count.ok_or_else(|| reject_word(word, "a count from 1 to 65535"))
}

fn parse_level(name: &str) -> Option<Level> {
    const LEVELS: [&str; 8] =
        ["hwthread", "core", "l1cache", "l2cache", "l3cache", "numa", "package", "socket"];
    Some(match expand_abbreviation(name, &LEVELS) {
        "hwthread" | "thread" => Level::Thread,
        "core" => Level::Core,
        "l1cache" | "l1dcache" => Level::L1,
        "l2cache" => Level::L2,
        "l3cache" => Level::L3,
        "numa" | "numanode" => Level::Numa,
        "package" | "socket" => Level::Package,
        _ => return None,
    })
}

fn parse_target(name: &str) -> Option<Target> {
    match name {
        "node" => Some(Target::Host),
        "gpu" => Some(Target::Gpu),
        _ => parse_level(name).map(Target::Level),
    }
}

/// Parses Hydra's list of kernel CPU indices, such as `0+2,4-7x2`. An entry may be empty.
fn parse_user_binding(list: &str) -> Result<Vec<Option<CpuSelection>>, OptionError> {
    let mut selections = Vec::new();
    for entry in list.split(',') {
        let (cpus, count) = entry.split_once('x').unwrap_or((entry, "1"));
        let parse_cpus = || cpus.replace('+', ",").parse().map(CpuSelection::Physical);
        let selection = (!cpus.is_empty()).then(parse_cpus).transpose();
        let selection = selection.map_err(|_| reject_word(entry, "CPUs such as 0+2 or 4-7"))?;
        selections.extend(std::iter::repeat_n(selection, parse_count(count)? as usize));
    }
    Ok(selections)
}
