//! `wireup info`: the installed version, and this machine's limits and devices.

use std::{
    io::{self, Write},
    os::unix::ffi::OsStrExt,
    process::ExitCode,
};

use clap::Args;
use rustix::process::{Resource, getrlimit};
use wireup_launcher::{Placement, hosts, library};
use wireup_transport::verbs::{self, DeviceReport, GidKind, GidReport, PortReport, PortSelection};

use crate::CliResult;

/// Show versions, limits, devices, and any problem that prevents the use of verbs
#[derive(Args)]
pub struct Info {
    /// Print only the path of libpmix.so.2
    #[arg(long)]
    library: bool,
}

impl Info {
    pub fn run(self) -> CliResult {
        let mut out = io::stdout().lock();
        if self.library {
            let path = library::find_library()?;
            if library::is_transient(&path) {
                return Err("the library exists only in memory, because there is no private \
                    directory that allows execution; set XDG_CACHE_HOME to one"
                    .into());
            }
            out.write_all(&[path.as_os_str().as_bytes(), b"\n"].concat())?;
            return Ok(ExitCode::SUCCESS);
        }
        let library = library::find_library()
            .map_or_else(|error| error.to_string(), |path| path.display().to_string());
        let format_limit = |resource, unit: u64, name: &str| match getrlimit(resource).current {
            Some(limit) => format!("{}{name}", limit / unit),
            None => "unlimited".into(),
        };
        let mut rows = vec![
            ("version", env!("CARGO_PKG_VERSION").into()),
            ("protocol", wireup_protocol::VERSION.to_string()),
            ("library", library),
            ("host", hosts::get_hostname()),
            ("CPUs", hosts::count_cpus().to_string()),
            ("open files", format_limit(Resource::Nofile, 1, "")),
            ("locked memory", format_limit(Resource::Memlock, 1024, " KiB")),
            ("ranks per job", format!("up to {}", Placement::MAX_RANKS)),
            ("ranks per node", format!("up to {}", Placement::MAX_RANKS_PER_NODE)),
        ];
        let inventory = verbs::query_devices();
        rows.extend(inventory.devices.iter().flat_map(format_device_rows));
        rows.push((
            "between nodes",
            inventory.selection.as_ref().map_or("TCP".into(), format_selection),
        ));
        rows.extend(inventory.problems.into_iter().map(|problem| ("note", problem)));
        for (name, value) in rows {
            writeln!(out, "{name:16}{value}")?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn format_device_rows(DeviceReport { name, ports }: &DeviceReport) -> Vec<(&'static str, String)> {
    let format_port_rows = |report: &PortReport| {
        let gids = report.gids.iter().map(|entry| ("", format!("  {}", format_gid(entry))));
        [("device", format!("{name} {}", format_port(report)))]
            .into_iter()
            .chain(gids)
            .collect::<Vec<_>>()
    };
    match ports {
        Ok(ports) => ports.iter().flat_map(format_port_rows).collect(),
        Err(reason) => vec![("device", format!("{name} cannot be used: {reason}"))],
    }
}

fn format_selection(PortSelection { device, port, gid: entry }: &PortSelection) -> String {
    format!("verbs on {device} port {}, {}", port.number, format_gid(entry))
}

fn format_port(&PortReport { number, active, lid, mtu, .. }: &PortReport) -> String {
    match lid {
        _ if !active => format!("port {number}: down"),
        Some(lid) => format!("port {number}: active, InfiniBand, LID {lid}, MTU {mtu}"),
        None => format!("port {number}: active, Ethernet, MTU {mtu}"),
    }
}

fn format_gid(GidReport { index, address, kind }: &GidReport) -> String {
    let kind = match kind {
        GidKind::InfiniBand => "InfiniBand",
        GidKind::RoceV2 => "RoCE v2",
        GidKind::RoceV1 => "RoCE v1",
    };
    format!("GID {index}: {} ({kind})", address.to_canonical())
}
