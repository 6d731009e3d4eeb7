//! Prints and draws the results of `wireup check`.

use std::io::{self, Write};

use clap::ValueEnum;
use plotters::prelude::*;
use tabwriter::TabWriter;
use wireup_launcher::format_count;

use super::{
    diagnosis::{Problem, find_quantile, format_memlock},
    protocol::Survey,
};
use crate::CliResult;

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    Table,
    Json,
}

pub fn print_report(survey: &Survey, problems: &[Problem], format: Format) -> CliResult<()> {
    let Survey { hosts, links, .. } = survey;
    if let Format::Json = format {
        let mut report =
            serde_json::json!({ "hosts": hosts, "links": links, "problems": problems });
        for (index, link) in links.iter().enumerate() {
            report["links"][index]["hosts"] = link.hosts.map(|host| &*hosts[host].name).into();
        }
        return Ok(writeln!(io::stdout(), "{report:#}")?);
    }
    let mut links_by_host = vec![Vec::new(); hosts.len()];
    links
        .iter()
        .for_each(|link| link.hosts.iter().for_each(|&host| links_by_host[host].push(link)));
    let format_median = |values: Vec<f64>| {
        find_quantile(values.into_iter(), 0.5).map_or("-".into(), |value| format!("{value:.0}"))
    };
    let mut out = TabWriter::new(io::stdout().lock());
    writeln!(out, "HOST\tVERSION\tMEMLOCK\tMTU\tROUND TRIP µs\tMbit/s\tVERBS LINKS\tVERBS PORTS")?;
    for (index, (host, links)) in hosts.iter().zip(links_by_host).enumerate() {
        let mtus = links.iter().filter_map(|link| link.mtu[usize::from(link.hosts[1] == index)]);
        let ports = Vec::from_iter(host.verbs_ports.iter().map(|port| &*port.name)).join(",");
        writeln!(
            out,
            "{}\t{}\t{}\t{}\t{}\t{}\t{} of {}\t{}",
            host.name,
            host.version,
            format_memlock(host),
            format_median(mtus.map(f64::from).collect()),
            format_median(links.iter().filter_map(|link| link.round_trip_us).collect()),
            format_median(links.iter().filter_map(|link| link.get_bandwidth()).collect()),
            links.iter().filter(|link| link.uses_verbs).count(),
            links.len(),
            if ports.is_empty() { "none" } else { &ports },
        )?;
    }
    let pair_count = hosts.len() * hosts.len().saturating_sub(1) / 2;
    let summary = format_count(problems.len() as u32, "problem");
    writeln!(out, "\ntested {} of {pair_count} links: {summary}", links.len())?;
    for Problem { hosts, symptom, remedy } in problems {
        writeln!(out, "{}: {symptom}; {remedy}", hosts.join(" - "))?;
    }
    Ok(out.flush()?)
}

/// Draws one cell for each sender (row) and receiver (column).
pub fn draw_heat_map(Survey { hosts, links, .. }: &Survey) -> CliResult<String> {
    const SIDE: i32 = 560;
    let longest_name = hosts.iter().map(|host| host.name.len() as i32).max().unwrap_or(0);
    let (left, top) = (24 + 8 * longest_name, 70 + 8 * longest_name);
    let to_offset = |index: usize| (index * SIDE as usize / hosts.len()) as i32;
    let rates = links.iter().flat_map(|link| link.mbit_per_s).flatten();
    let max_rate = rates.fold(1.0, f64::max);
    let mut svg = String::new();
    {
        let size = ((left + SIDE + 20) as u32, (top + SIDE + 20) as u32);
        let area = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        area.fill(&WHITE)?;
        let font = ("sans-serif", 15).into_font();
        area.draw(&Text::new(
            "wireup check: Mbit/s from each row to each column",
            (12, 10),
            font.clone(),
        ))?;
        let key =
            format!("blue: {max_rate:.0}; yellow: 100 times less; red: failed; white: not tested");
        area.draw(&Text::new(key, (12, 30), font.clone()))?;
        for (index, host) in hosts.iter().enumerate().step_by(hosts.len().div_ceil(32).max(1)) {
            let middle = i32::midpoint(to_offset(index), to_offset(index + 1)) - 6;
            area.draw(&Text::new(&*host.name, (12, top + middle), font.clone()))?;
            let upright = font.transform(FontTransform::Rotate270);
            area.draw(&Text::new(&*host.name, (left + middle, top - 8), upright))?;
        }
        for (link, direction) in links.iter().flat_map(|link| [(link, 0), (link, 1)]) {
            let (row, column) = (link.hosts[direction], link.hosts[1 - direction]);
            let rate = link.mbit_per_s[direction];
            let color = rate.map_or(RGBColor(215, 48, 39), |rate| {
                let slowness = ((max_rate / rate).log10() / 2.0).clamp(0.0, 1.0);
                let mix = |fast: f64, slow: f64| (fast + (slow - fast) * slowness) as u8;
                RGBColor(mix(110.0, 255.0), mix(170.0, 220.0), mix(225.0, 80.0))
            });
            let (x, y) = (left + to_offset(column), top + to_offset(row));
            let corner =
                ((x + 1).max(left + to_offset(column + 1)), (y + 1).max(top + to_offset(row + 1)));
            area.draw(&Rectangle::new([(x, y), corner], color.filled()))?;
            if hosts.len() <= 10 {
                let label = rate.map_or("failed".into(), |rate| format!("{rate:.0}"));
                area.draw(&Text::new(label, (x + 6, y + 6), font.clone()))?;
            }
        }
        area.present()?;
    }
    Ok(svg)
}
