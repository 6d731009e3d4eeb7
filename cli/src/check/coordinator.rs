//! Schedules the pairs of hosts in rounds, and collects their reports.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, BufRead, BufReader, Write},
    process::{Child, ChildStdout},
    sync::mpsc::{self, TryRecvError},
    thread,
    time::{Duration, Instant},
};

use indicatif::{ProgressBar, ProgressStyle};
use wireup_transport::{LinkEvent, Links};
use wireup_types::ListenAddresses;

use super::protocol::{HostReport, JobEvent, LinkReport, Message, Survey, to_node};
use crate::CliResult;

/// Enough for all pairs of 64 hosts. In a larger cluster, each host is tested with this many others.
const MAX_ROUNDS: usize = 63;
/// Longer than all the timeouts of one measurement. It is reached only if a rank has crashed.
const REPORT_TIMEOUT: Duration = Duration::from_secs(180);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Returns the rounds of a round-robin tournament, or an evenly spaced sample of them.
fn list_rounds(host_count: usize) -> Vec<Vec<[usize; 2]>> {
    let modulus = host_count.next_multiple_of(2) - 1;
    let round_count = modulus.min(MAX_ROUNDS);
    let list_pairs = |round: usize| {
        let center = round * modulus / round_count;
        let pairs = (1..=modulus / 2)
            .map(|step| [(center + step) % modulus, (center + modulus - step) % modulus]);
        let pairs = pairs.chain([[center, modulus]]).filter(|pair| pair[1] < host_count);
        pairs.map(|[a, b]| [a.min(b), a.max(b)]).collect()
    };
    (0..round_count).map(list_pairs).collect()
}

/// Returns the events in the job's `output`. Other lines, such as those of `--display-map`, are
/// copied to standard error.
fn read_job_events(output: ChildStdout) -> io::Result<mpsc::Receiver<JobEvent>> {
    let (sender, events) = mpsc::channel();
    thread::Builder::new().spawn(move || {
        for line in BufReader::new(output).lines().map_while(Result::ok) {
            match serde_json::from_str(&line) {
                Ok(event) => drop(sender.send(event)),
                Err(_) => drop(writeln!(io::stderr(), "{line}")),
            }
        }
    })?;
    Ok(events)
}

/// The keys of the maps are the hosts' ranks.
struct Coordinator<'a> {
    links: &'a mut Links,
    job_events: mpsc::Receiver<JobEvent>,
    names: Vec<String>,
    registrations: BTreeMap<usize, (ListenAddresses, HostReport)>,
    failures: BTreeMap<usize, String>,
    /// The hosts that owe a registration or a report.
    awaited_hosts: BTreeSet<usize>,
    reports: Vec<LinkReport>,
}

impl Coordinator<'_> {
    /// Handles messages and events until no host is awaited. A host that takes longer than `timeout`
    /// has failed.
    fn wait_for_hosts(&mut self, timeout: Duration) -> CliResult<()> {
        let deadline = Instant::now() + timeout;
        while !self.awaited_hosts.is_empty() {
            if let Some(event) = self.links.next_event() {
                self.handle_link_event(event)?;
                continue;
            }
            match self.job_events.try_recv() {
                Ok(JobEvent::HostLost(name, reason)) => {
                    let host = self.names.iter().position(|other| *other == name);
                    host.into_iter().for_each(|host| self.record_failure(host, reason.clone()));
                }
                Ok(JobEvent::Isolated(host, reason)) => {
                    self.record_failure(host, format!("it cannot reach this host: {reason}"));
                }
                Ok(JobEvent::Hosts(_)) => {}
                Err(TryRecvError::Disconnected) => return Err("the check could not finish".into()),
                Err(TryRecvError::Empty) if Instant::now() < deadline => {
                    self.links.poll(Some(POLL_INTERVAL), &mut Vec::new())?;
                }
                Err(TryRecvError::Empty) => {
                    for host in self.awaited_hosts.clone() {
                        self.record_failure(host, format!("no report within {timeout:?}"));
                    }
                }
            }
        }
        Ok(())
    }

    fn handle_link_event(&mut self, event: LinkEvent) -> CliResult<()> {
        let LinkEvent::Message(from, bytes) = event else { return Ok(()) };
        let host = from.0 as usize - 1;
        match Message::parse(&bytes)? {
            _ if !self.awaited_hosts.remove(&host) => {}
            Message::Register { addresses, host: report } => {
                self.registrations.insert(host, (addresses, report));
            }
            Message::Report(report) => self.reports.push(report),
            _ => {}
        }
        Ok(())
    }

    fn record_failure(&mut self, host: usize, reason: String) {
        self.awaited_hosts.remove(&host);
        self.failures.entry(host).or_insert(reason);
    }

    fn measure_links(&mut self) -> CliResult<()> {
        let hosts = Vec::from_iter(self.registrations.keys().copied());
        let rounds = if hosts.is_empty() { Vec::new() } else { list_rounds(hosts.len()) };
        let progress = ProgressBar::new(rounds.iter().map(Vec::len).sum::<usize>() as u64)
            .with_style(ProgressStyle::with_template("{bar:30} {pos}/{len} links, {elapsed}")?);
        for pairs in rounds {
            for [from, to] in pairs.iter().map(|pair| pair.map(|index| hosts[index])) {
                if !self.failures.contains_key(&from) && !self.failures.contains_key(&to) {
                    let addresses = self.registrations[&to].0.clone();
                    Message::Measure(to, addresses).send(self.links, to_node(from), 0);
                    self.awaited_hosts.insert(from);
                }
            }
            self.wait_for_hosts(REPORT_TIMEOUT)?;
            progress.inc(pairs.len() as u64);
        }
        progress.finish_and_clear();
        Ok(())
    }

    /// The links of a host that has failed would only repeat that failure, so they are omitted.
    fn build_survey(mut self) -> Survey {
        self.registrations.retain(|host, _| !self.failures.contains_key(host));
        let ranks = Vec::from_iter(self.registrations.keys().copied());
        let renumber = |link: LinkReport| {
            let [from, to] = link.hosts.map(|rank| ranks.binary_search(&rank).ok());
            Some(LinkReport { hosts: [from?, to?], ..link })
        };
        let mut links = Vec::from_iter(self.reports.into_iter().filter_map(renumber));
        links.sort_by_key(|link| link.hosts);
        let add_name = |(host, reason): (usize, _)| (self.names[host].clone(), reason);
        Survey {
            hosts: self.registrations.into_values().map(|(_, report)| report).collect(),
            links,
            failures: self.failures.into_iter().map(add_name).collect(),
        }
    }
}

/// Tests the hosts of `job`, whose standard output must be a pipe. If no host has failed, the job has
/// exited when this returns.
pub fn measure_cluster(
    links: &mut Links,
    job: &mut Child,
    launch_timeout: Duration,
) -> CliResult<Survey> {
    let job_events = read_job_events(job.stdout.take().expect("the output is piped"))?;
    let Ok(JobEvent::Hosts(names)) = job_events.recv() else {
        return Err("the check could not start".into());
    };
    let (registrations, failures, reports) = Default::default();
    let awaited_hosts = (0..names.len()).collect();
    let mut coordinator =
        Coordinator { links, job_events, names, registrations, failures, awaited_hosts, reports };
    coordinator.wait_for_hosts(launch_timeout + REPORT_TIMEOUT)?;
    coordinator.measure_links()?;
    for &host in coordinator.registrations.keys() {
        Message::Exit.send(coordinator.links, to_node(host), 0);
    }
    while coordinator.failures.is_empty() && job.try_wait()?.is_none() {
        coordinator.links.poll(Some(POLL_INTERVAL), &mut Vec::new())?;
    }
    Ok(coordinator.build_survey())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn list_rounds_has_each_pair_once_and_each_host_once_per_round() {
        for host_count in (1..=64).chain([1000]) {
            let rounds = list_rounds(host_count);
            for pairs in &rounds {
                assert_eq!(BTreeSet::from_iter(pairs.as_flattened()).len(), 2 * pairs.len());
            }
            let expected = host_count * (host_count - 1).min(MAX_ROUNDS) / 2;
            assert_eq!(BTreeSet::from_iter(rounds.concat()).len(), expected);
        }
    }
}
