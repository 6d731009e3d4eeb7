//! Finds the bad hosts and links in a survey. It has no I/O.

use std::collections::BTreeMap;

use serde::Serialize;

use super::protocol::{HostReport, LinkReport, Survey};

/// A link is an outlier if it is this many times slower than the best quarter of the links.
const OUTLIER_FACTOR: f64 = 20.0;
const MIN_MBIT_PER_S: f64 = 10.0;
const MIN_OUTLYING_ROUND_TRIP_US: f64 = 1000.0;

#[derive(Serialize)]
pub struct Problem {
    /// One host, or the two ends of a link.
    pub hosts: Vec<String>,
    pub symptom: String,
    pub remedy: &'static str,
}

/// Returns the value at `fraction` of the sorted `values`.
pub fn find_quantile(values: impl Iterator<Item = f64>, fraction: f64) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(((values.len() as f64 - 1.0) * fraction).round() as usize).copied()
}

pub fn list_problems(survey: &Survey, expects_verbs: bool) -> Vec<Problem> {
    let to_problem = |(host, reason): &(String, String)| Problem {
        hosts: vec![host.clone()],
        symptom: reason.clone(),
        remedy: "check that the host is up, accepts logins, and reaches this host",
    };
    let mut problems = Vec::from_iter(survey.failures.iter().map(to_problem));
    problems.extend(list_host_problems(&survey.hosts, expects_verbs));
    let bandwidth = find_quantile(survey.links.iter().filter_map(LinkReport::get_bandwidth), 0.75);
    let round_trip = find_quantile(survey.links.iter().filter_map(|link| link.round_trip_us), 0.25);
    let diagnose_link = |link: &LinkReport| {
        let notice = link.notice.as_ref().map(|text| format!(" ({text})")).unwrap_or_default();
        let has_ports = link.hosts.iter().all(|&host| !survey.hosts[host].verbs_ports.is_empty());
        Some(match (link.round_trip_us, link.mtu, link.get_bandwidth()) {
            (None, ..) => {
                (format!("unreachable{notice}"), "check the cables, routes and firewalls")
            }
            (_, [Some(a), Some(b)], _) if a != b => {
                (format!("the ends have MTU {a} and {b}"), "give both interfaces the same MTU")
            }
            (.., None) => (
                "small messages arrive, but large ones do not".into(),
                "give every interface and switch port on the path the same MTU",
            ),
            _ if expects_verbs && has_ports && !link.uses_verbs => {
                (format!("no verbs{notice}"), "check the RDMA fabric, and compare `wireup info`")
            }
            (.., Some(rate)) if rate < MIN_MBIT_PER_S.max(bandwidth? / OUTLIER_FACTOR) => (
                format!("slow, at {rate:.1} Mbit/s"),
                "check the port's rate, error counters and traffic shaping",
            ),
            (Some(time), ..)
                if time > MIN_OUTLYING_ROUND_TRIP_US.max(round_trip? * OUTLIER_FACTOR) =>
            {
                (format!("a round trip takes {time:.0} µs"), "check the route and the host's load")
            }
            _ => return None,
        })
    };
    let mut faults: Vec<_> =
        survey.links.iter().filter_map(|link| Some((link.hosts, diagnose_link(link)?))).collect();

    // A host is at fault if most of its links have the same fault.
    let (mut link_counts, mut fault_counts) = (vec![0; survey.hosts.len()], BTreeMap::new());
    survey.links.iter().flat_map(|link| link.hosts).for_each(|host| link_counts[host] += 1);
    for (hosts, (symptom, remedy)) in &faults {
        for &host in hosts {
            fault_counts.entry((host, *remedy)).or_insert((0, symptom.clone())).0 += 1;
        }
    }
    for ((host, remedy), (count, symptom)) in fault_counts {
        if count >= 2 && 3 * count > 2 * link_counts[host] {
            let symptom = format!("{symptom}, on {count} of its {} links", link_counts[host]);
            problems.push(Problem {
                hosts: vec![survey.hosts[host].name.clone()],
                symptom,
                remedy,
            });
            faults.retain(|(hosts, fault)| !(hosts.contains(&host) && fault.1 == remedy));
        }
    }
    for (hosts, (symptom, remedy)) in faults {
        let hosts = hosts.map(|host| survey.hosts[host].name.clone()).into();
        problems.push(Problem { hosts, symptom, remedy });
    }
    problems
}

fn list_host_problems(hosts: &[HostReport], expects_verbs: bool) -> Vec<Problem> {
    let mut problems = Vec::new();
    let mut compare_hosts = |name, remedy, get_value: fn(&HostReport) -> String| {
        let mut counts = BTreeMap::new();
        hosts.iter().for_each(|host| *counts.entry(get_value(host)).or_insert(0) += 1);
        let (usual, _) = counts.into_iter().max_by_key(|entry| entry.1).unwrap_or_default();
        for host in hosts.iter().filter(|host| get_value(host) != usual) {
            let symptom = format!("{name} is {}, and on most hosts {usual}", get_value(host));
            problems.push(Problem { hosts: vec![host.name.clone()], symptom, remedy });
        }
    };
    compare_hosts("the kernel", "boot the same image", |host| host.kernel.clone());
    compare_hosts("the memlock limit", "set the same `ulimit -l`", format_memlock);
    if expects_verbs {
        let remedy = "check each port's cable and configuration, and compare `wireup info`";
        compare_hosts("the set of verbs ports", remedy, format_port_set);
        for host in hosts {
            problems.extend(host.verbs_problems.iter().map(|symptom| Problem {
                hosts: vec![host.name.clone()],
                symptom: symptom.clone(),
                remedy: "pass `--transport tcp` if the host is not to use verbs",
            }));
        }
    }
    problems
}

pub fn format_memlock(host: &HostReport) -> String {
    host.memlock_bytes.map_or("unlimited".into(), |bytes| format!("{} KiB", bytes >> 10))
}

/// Describes the ports without their names, which may differ between equal hosts.
fn format_port_set(host: &HostReport) -> String {
    let mut counts = BTreeMap::new();
    host.verbs_ports
        .iter()
        .for_each(|port| *counts.entry((port.mbit_per_s, port.mtu)).or_insert(0) += 1);
    let format_kind = |((rate, mtu), count): ((u32, u32), u32)| {
        format!("{count} of {} Gbit/s with MTU {mtu}", f64::from(rate) / 1e3)
    };
    let kinds = Vec::from_iter(counts.into_iter().rev().map(format_kind));
    if kinds.is_empty() { "empty".into() } else { kinds.join(" and ") }
}

#[test]
fn list_problems_names_the_hosts_with_a_missing_port_a_slow_port_or_a_small_mtu() {
    let create_host = |(index, ports): (usize, &[(u32, u32)])| {
        let to_port = |&(mbit_per_s, mtu): &_| super::protocol::VerbsPort {
            name: String::new(),
            mbit_per_s,
            mtu,
        };
        let verbs_ports = ports.iter().map(to_port).collect();
        HostReport { name: format!("n{index}"), verbs_ports, ..HostReport::default() }
    };
    let good = (400_000, 4096);
    let ports: [&[_]; _] =
        [&[good; 2], &[good], &[good, (100_000, 4096)], &[good, (400_000, 1024)], &[good; 2]];
    let hosts = ports.into_iter().enumerate().map(create_host).collect();
    let problems = list_problems(&Survey { hosts, ..Survey::default() }, true);
    assert!(problems.iter().map(|problem| &problem.hosts[0]).eq(["n1", "n2", "n3"]));
    assert!(problems[1].symptom.contains("1 of 100 Gbit/s"), "{}", problems[1].symptom);
}
