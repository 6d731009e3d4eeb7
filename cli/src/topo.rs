//! `wireup topo`: the distance from each NUMA node to each device, and the best adapter for each GPU.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

use clap::{Args, ValueHint};
use serde_json::json;
use tabwriter::TabWriter;
use wireup_launcher::hosts;
use wireup_topology::{
    Device, Level, Machine, NicAffinity, Route,
    hwloc::{Source, Topology},
};

use crate::CliResult;

/// Show the distance from each NUMA node to each device, and the best adapter for each GPU
#[derive(Args)]
pub struct Topo {
    /// Describe the machine in this file from `lstopo --of xml` instead of this machine
    #[arg(short, long, value_name = "FILE.xml", value_hint = ValueHint::FilePath)]
    input: Option<PathBuf>,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Topo {
    pub fn run(self) -> CliResult {
        let topology = match &self.input {
            Some(file) => read_topology(file)?,
            None => Topology::load(Source::ThisMachine)?,
        };
        let (machine, mut out) = (topology.machine(), io::stdout().lock());
        if self.json {
            writeln!(out, "{:#}", to_json(&machine))?;
        } else {
            print_tables(&machine, TabWriter::new(out))?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Loads the topology in `file`, which `lstopo --of xml` wrote.
pub fn read_topology(file: &Path) -> CliResult<Topology> {
    let load = || -> CliResult<_> { Ok(Topology::load(Source::Xml(&fs::read(file)?))?) };
    Ok(load().map_err(|error| format!("cannot read {}: {error}", file.display()))?)
}

/// Returns the distance from the nearest CPU of each NUMA node; `None` for a node without CPUs.
fn list_distances(machine: &Machine, device: &Device) -> Vec<Option<u16>> {
    let nodes = machine.parts(Level::Numa).iter();
    nodes.map(|node| device.distance(&node.cpus).map(|range| *range.start())).collect()
}

fn format_route(route: Route) -> &'static str {
    match route {
        Route::Switch => "PCI switch",
        Route::HostBridge => "host bridge",
        Route::Numa => "NUMA node",
        Route::Package => "package",
        Route::Machine => "machine",
    }
}

fn print_tables(machine: &Machine, mut out: impl Write) -> io::Result<()> {
    let nodes = machine.parts(Level::Numa);
    writeln!(out, "NUMA\tCPUS")?;
    for node in nodes {
        let cpus = if node.cpus.is_empty() { "-".into() } else { node.cpus.to_string() };
        writeln!(out, "{}\t{cpus}", node.number)?;
    }

    if machine.devices.is_empty() {
        writeln!(out, "\nhwloc finds no network, RDMA, GPU, coprocessor or block device.")?;
        return out.flush();
    }
    write!(out, "\nDEVICE\tTYPE\tPCI")?;
    nodes.iter().try_for_each(|node| write!(out, "\tNUMA {}", node.number))?;
    for device @ Device { name, types, pci, is_down: down, .. } in &machine.devices {
        let state = if *down { " (down)" } else { "" };
        write!(out, "\n{name}\t{}{state}\t{}", types.name(), pci.as_deref().unwrap_or("-"))?;
        for distance in list_distances(machine, device) {
            write!(out, "\t{}", distance.map_or("-".into(), |number| number.to_string()))?;
        }
    }
    writeln!(out)?;

    let pairs = machine.nic_affinities();
    if !pairs.is_empty() {
        writeln!(out, "\nGPU\tADAPTER\tTHROUGH")?;
    }
    for NicAffinity { gpu, adapter } in pairs {
        let (name, route) =
            adapter.map_or(("none", "-"), |(device, route)| (&device.name, format_route(route)));
        writeln!(out, "{}\t{name}\t{route}", gpu.name)?;
    }
    out.flush()
}

fn to_json(machine: &Machine) -> serde_json::Value {
    let host = hosts::get_hostname();
    let nodes = machine.parts(Level::Numa).iter();
    let nodes = nodes.map(|node| json!({ "number": node.number, "cpus": node.cpus }));
    let devices = machine.devices.iter().map(|device| {
        json!({
            "name": device.name,
            "type": device.types.name(),
            "uuid": device.uuid(&host),
            "pci": device.pci,
            "down": device.is_down,
            "distances": list_distances(machine, device),
        })
    });
    let gpus = machine.nic_affinities().into_iter().map(|NicAffinity { gpu, adapter }| {
        let (adapter, route) =
            adapter.map(|(device, route)| (&device.name, format_route(route))).unzip();
        json!({ "name": gpu.name, "adapter": adapter, "through": route })
    });
    json!({
        "numa_nodes": Vec::from_iter(nodes),
        "devices": Vec::from_iter(devices),
        "gpus": Vec::from_iter(gpus),
    })
}
