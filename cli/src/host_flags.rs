//! The flags that select a job's hosts.

use std::{
    io::{self, Write},
    path::PathBuf,
};

use clap::{Args, ValueHint, value_parser};
use tabwriter::TabWriter;
use wireup_launcher::{
    AppRequirements, MappingDefaults, Placement,
    hosts::{self, Host, HostListError},
};

/// The alias makes clap treat the `Vec` as one value.
type HostList = Vec<Host>;

/// The rank count and hosts of one program.
#[derive(Args)]
#[command(about = None, long_about = None, next_help_heading = "Placement")]
pub struct AppPlacementArgs {
    /// How many ranks to start [default: one for each slot]
    #[arg(short = 'n', long = "np", alias = "n", value_name = "N")]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    ranks: Option<u32>,

    /// The hosts and their slots, such as a:2,b:2 or node[01-16]:8; with --hostfile, a selection of
    /// that file's hosts
    #[arg(short = 'H', long, alias = "hosts", value_name = "LIST", value_parser = hosts::parse_list)]
    #[arg(value_hint = ValueHint::Hostname)]
    host: Vec<HostList>,

    /// A file of hosts, with lines such as "a slots=2" or "a:2"
    #[arg(long, alias = "machinefile", value_name = "FILE", value_hint = ValueHint::FilePath)]
    hostfile: Option<PathBuf>,
}

/// The hosts of a job whose first program lists none.
#[derive(Args)]
#[command(about = None, long_about = None, next_help_heading = "Placement")]
pub struct HostArgs {
    /// Run K nodes on this machine, connected by the real transport
    #[arg(long, value_name = "K", conflicts_with_all = ["host", "hostfile"])]
    #[arg(value_parser = value_parser!(u32).range(1..=4096))]
    local_nodes: Option<u32>,

    /// The host file to use if no other flag and no scheduler gives hosts
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    default_hostfile: Option<PathBuf>,

    /// Print each host's slots and ranks before the job starts
    #[arg(long)]
    pub display_allocation: bool,

    /// Accepted and ignored: every listed host can run spawned ranks
    #[arg(long, hide = true)]
    all_hosts: bool,
}

impl AppPlacementArgs {
    fn into_requirements(
        self,
        defaults: MappingDefaults,
    ) -> Result<AppRequirements, HostListError> {
        let mut file_hosts = self.hostfile.as_deref().map(hosts::read_file).transpose()?;
        let mut listed_hosts = self.host.concat();
        if defaults == MappingDefaults::OpenMpi {
            // Open MPI counts slots for a host file's entries only, and asks the scheduler first.
            listed_hosts.iter_mut().for_each(|host| host.may_oversubscribe = false);
            if let Some(hosts) = &mut file_hosts
                && let Some(allocation) = hosts::read_allocation()?
            {
                *hosts = hosts::assign_allocated_slots(hosts, &allocation);
            }
        }
        let hosts = match file_hosts {
            _ if listed_hosts.is_empty() => file_hosts,
            Some(available) => Some(hosts::select_hosts(&available, &listed_hosts)?),
            None => Some(listed_hosts),
        };
        Ok(AppRequirements { rank_count: self.ranks, hosts })
    }
}

impl HostArgs {
    /// Returns the job's hosts, and the requirements of `apps`. The first program's hosts are the job's.
    pub fn list_hosts(
        &self,
        apps: impl Iterator<Item = AppPlacementArgs>,
        defaults: MappingDefaults,
    ) -> Result<(Vec<Host>, Vec<AppRequirements>), HostListError> {
        let mut requirements =
            apps.map(|app| app.into_requirements(defaults)).collect::<Result<Vec<_>, _>>()?;
        let hosts = match (requirements[0].hosts.take(), self.local_nodes) {
            (Some(hosts), _) => hosts,
            (None, Some(count)) => hosts::list_local_nodes(count),
            (None, None) => match (hosts::read_allocation()?, &self.default_hostfile) {
                (Some(hosts), _) => hosts,
                (None, Some(path)) => hosts::read_file(path)?,
                (None, None) => hosts::list_this_machine(),
            },
        };
        Ok((hosts, requirements))
    }
}

/// Prints a row for each host.
pub fn print_allocation(placement: &Placement) -> io::Result<()> {
    let mut out = TabWriter::new(io::stdout().lock());
    writeln!(out, "HOST\tSLOTS\tRANKS")?;
    for (name, slot_count, rank_count) in placement.iter_hosts() {
        writeln!(out, "{name}\t{slot_count}\t{rank_count}")?;
    }
    out.flush()
}
