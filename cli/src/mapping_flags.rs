//! The flags that map ranks to hosts, CPUs and GPUs, and the table that shows the result.

use std::{
    io::{self, BufWriter, Write},
    path::PathBuf,
};

use clap::{Args, ValueHint, value_parser};
use tabwriter::TabWriter;
use wireup_launcher::{
    AppContext, AppRequirements, Binding, JobRequest, MappingDefaults, MappingOptions, OptionError,
    Placement, ProbeSettings, RankBy, TopologySource, find_variable, hosts::Host,
};
use wireup_topology::{Assignment, IndexList};
use wireup_types::Rank;

use crate::{CliResult, choices::build_choice_parser, topo::read_topology};

/// How ranks are mapped, numbered and bound.
#[derive(Args)]
#[command(about = None, long_about = None, next_help_heading = "Mapping and binding")]
pub struct MappingArgs {
    /// Map ranks by slot, node, hwthread, core, l1cache, l2cache, l3cache, numa, package, gpu,
    /// ppr:N:OBJECT or seq; append qualifiers such as :PE=4, :span or :hwtcpus
    #[arg(long, value_name = "POLICY", value_parser = check_map_by)]
    map_by: Vec<String>,

    /// The order in which the mapped ranks are numbered
    #[arg(long, value_name = "ORDER", ignore_case = true, value_parser = build_choice_parser(&[
        ("slot", RankBy::Slot), ("node", RankBy::Node), ("fill", RankBy::Fill), ("span", RankBy::Span),
    ]))]
    rank_by: Option<RankBy>,

    /// Bind each rank to none, hwthread, core, l1cache, l2cache, l3cache, numa or package; append
    /// qualifiers such as :overload-allowed
    #[arg(long, value_name = "LEVEL", value_parser = check_bind_to)]
    bind_to: Vec<String>,

    /// How many ranks each host gets
    #[arg(short = 'N', long, aliases = ["npernode", "ppn"], value_name = "N")]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    ranks_per_node: Option<u32>,

    /// The same as -N 1
    #[arg(long, hide = true, conflicts_with = "ranks_per_node")]
    pernode: bool,

    /// How many ranks each package gets, like --map-by ppr:N:package
    #[arg(long, alias = "npersocket", value_name = "N", value_parser = value_parser!(u16).range(1..))]
    ranks_per_package: Option<u16>,

    /// How many cores each rank is bound to, like --map-by :PE=N
    #[arg(long, alias = "cpus-per-proc", value_name = "N", value_parser = value_parser!(u16).range(1..))]
    cpus_per_rank: Option<u16>,

    /// Use only these cores of each host, by logical index, such as 0-3,8
    #[arg(long, alias = "cpu-set", value_name = "LIST")]
    cpu_list: Option<IndexList>,

    /// A file that gives each rank's host and cores, with lines such as "rank 0=a slot=1:0-2"
    #[arg(long, alias = "rf", value_name = "FILE", value_hint = ValueHint::FilePath)]
    rankfile: Option<PathBuf>,

    /// Count CPUs in hardware threads instead of cores
    #[arg(long)]
    use_hwthread_cpus: bool,

    /// Let hosts take more ranks than their stated slots
    #[arg(long, overrides_with = "nooversubscribe")]
    oversubscribe: bool,

    /// Place no rank on this machine
    #[arg(long)]
    nolocal: bool,

    /// Cancel an earlier --oversubscribe
    #[arg(long, hide = true)]
    nooversubscribe: bool,

    /// Give each rank one GPU and the nearest RDMA adapter, bind the rank near them, and set
    /// CUDA_VISIBLE_DEVICES, UCX_NET_DEVICES and their counterparts
    #[arg(long)]
    nearest_gpu: bool,

    /// The launcher whose slot counts, mapping and binding apply where no flag says otherwise
    #[arg(long, value_name = "LAUNCHER", default_value = "wireup", value_parser = build_choice_parser(&[
        ("wireup", MappingDefaults::Wireup), ("openmpi", MappingDefaults::OpenMpi),
        ("hydra", MappingDefaults::Hydra),
    ]))]
    pub mapping_defaults: MappingDefaults,

    /// Print each rank's CPU binding
    #[arg(long)]
    report_bindings: bool,

    /// Print each rank's host before the job starts, and each rank's binding as it starts
    #[arg(long)]
    display_map: bool,

    /// Print where each rank would run, and start nothing
    #[arg(long)]
    pub dry_run: bool,

    /// With --dry-run, assume that every host is like the one in this file from `lstopo --of xml`
    #[arg(long, value_name = "FILE.xml", requires = "dry_run", value_hint = ValueHint::FilePath)]
    topology: Option<PathBuf>,
}

impl MappingArgs {
    /// Returns the options that the flags give, for a job that runs `apps`.
    pub fn to_options(&self, apps: &[AppContext]) -> Result<MappingOptions, OptionError> {
        let mut options = MappingOptions::default();
        self.map_by.iter().try_for_each(|text| options.apply_map_by(text))?;
        self.bind_to.iter().try_for_each(|text| options.apply_bind_to(text))?;
        if let Some(count) = self.ranks_per_package {
            options.apply_map_by(&format!("ppr:{count}:package"))?;
        }
        options.defaults = self.mapping_defaults;
        options.rank_by = self.rank_by;
        options.ranks_per_node = self.ranks_per_node.or(self.pernode.then_some(1));
        options.cpus_per_rank = self.cpus_per_rank.map(u32::from).or(options.cpus_per_rank);
        options.cpu_list = self.cpu_list.clone().or(options.cpu_list);
        options.rankfile = self.rankfile.clone().or(options.rankfile);
        options.counts_hardware_threads |= self.use_hwthread_cpus;
        options.oversubscribe =
            self.oversubscribe || (options.oversubscribe && !self.nooversubscribe);
        options.counts_threads_as_slots = self.use_hwthread_cpus;
        options.excludes_this_machine |= self.nolocal;
        options.assigns_gpus = self.nearest_gpu;
        options.has_openmp_binding = apps.iter().any(has_openmp_binding);
        options.report |= self.report_bindings || self.display_map;
        Ok(options)
    }

    /// Places a job, and prints the result if a flag asks for it. `probe_settings` applies if the
    /// placement depends on the topologies of other hosts.
    pub fn place_job(
        &self,
        hosts: &[Host],
        requirements: &[AppRequirements],
        apps: &[AppContext],
        probe_settings: ProbeSettings,
    ) -> CliResult<(Placement, Binding)> {
        let topologies = &match &self.topology {
            Some(file) => TopologySource::Assumed(read_topology(file)?.machine()),
            None if self.dry_run => TopologySource::ThisMachine,
            None => TopologySource::Hosts(Box::new(probe_settings)),
        };
        let options = &self.to_options(apps)?;
        let request = JobRequest { hosts, requirements, apps, options, topologies };
        let (placement, binding) = request.place()?;
        if self.dry_run || self.display_map {
            let policy = binding.policy.as_ref().filter(|_| self.dry_run);
            let assignments =
                policy.map(|policy| request.preview(&placement, policy)).transpose()?;
            print_placement(&placement, apps, &assignments.unwrap_or_default())?;
        }
        Ok((placement, binding))
    }
}

/// Returns whether the OpenMP runtime of `app` would bind its threads.
fn has_openmp_binding(app: &AppContext) -> bool {
    let get_variable = |name| find_variable(&app.exports, name).filter(|value| !value.is_empty());
    match get_variable("OMP_PROC_BIND") {
        Some(value) => !value.trim().eq_ignore_ascii_case("false"),
        None => get_variable("OMP_PLACES").is_some(),
    }
}

/// Prints a row for each rank. `assignments` is indexed by rank, or empty.
fn print_placement(
    placement: &Placement,
    apps: &[AppContext],
    assignments: &[Assignment],
) -> io::Result<()> {
    let mut out = TabWriter::new(BufWriter::new(io::stdout().lock()));
    let extra_headings = match assignments.first() {
        None => "",
        Some(Assignment { gpu: None, .. }) => "CPUS\t",
        Some(_) => "CPUS\tGPU\tADAPTER\t",
    };
    writeln!(out, "RANK\tHOST\t{extra_headings}PROGRAM")?;
    for (Rank(rank), host, app) in placement.iter_ranks() {
        write!(out, "{rank}\t{host}\t")?;
        if let Some(Assignment { cpus, gpu, .. }) = assignments.get(rank as usize) {
            write!(out, "{}\t", cpus.as_ref().map_or("unbound".into(), ToString::to_string))?;
            if let Some(gpu) = gpu {
                write!(out, "{}\t{}\t", gpu.id, gpu.adapter.as_deref().unwrap_or("none"))?;
            }
        }
        writeln!(out, "{}", apps[app].argv[0].display())?;
    }
    out.flush()
}

fn check_map_by(text: &str) -> Result<String, OptionError> {
    MappingOptions::default().apply_map_by(text).map(|()| text.into())
}

fn check_bind_to(text: &str) -> Result<String, OptionError> {
    MappingOptions::default().apply_bind_to(text).map(|()| text.into())
}

#[cfg(test)]
mod tests;
