//! Asks hosts who they are, to find the names of one machine that resolve to different addresses.
//!
//! Asking costs a login, so it is skipped if the names form one numbered series, such as
//! `node[01-64]`, which names each machine once.

use std::{
    collections::{HashMap, HashSet},
    fs,
    io::{self, Write},
    net::IpAddr,
    os::unix::process::CommandExt,
    process::{ExitCode, Stdio},
    rc::Rc,
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    sync::Semaphore,
    task::JoinSet,
    time::timeout,
};

use super::{
    Host, HostOrigin, get_hostname,
    identity::{HostIdentity, identify_hosts, normalize_name, strip_domain},
};
use crate::{error::SystemError, pipe::to_async_reader, process::block_on, remote::LaunchAgent};

/// The subcommand that makes the `wireup` executable call [`print_identity`].
pub const IDENTIFY_SUBCOMMAND: &str = "identify";

/// Marks the identity in whatever a login shell prints.
const IDENTITY_MARKER: &str = "\u{1}wireup host ";
const MAX_OUTPUT_BYTES: u64 = 1 << 20;
const MAX_CONCURRENT_LOGINS: usize = 64;

/// Prints this host's identity for [`rename_aliases`].
pub fn print_identity() -> ExitCode {
    match read_identity().map(|identity| writeln!(io::stdout(), "{IDENTITY_MARKER}{identity}")) {
        Some(Ok(())) => ExitCode::SUCCESS,
        _ => ExitCode::FAILURE,
    }
}

/// Containers share a boot ID, and cloned machines may share a host name.
fn read_identity() -> Option<String> {
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let network = fs::read_link("/proc/self/ns/net").ok()?;
    Some(format!("{} {} {}", boot_id.trim(), network.display(), get_hostname()))
}

/// Gives the entries of `hosts` that are one machine the name of the first of them, or this
/// machine's name. A host that does not answer within `launch_timeout` keeps its name, and the launch
/// reports its failure.
pub fn rename_aliases<'a>(
    hosts: impl Iterator<Item = &'a mut Host>,
    launch_agent: &LaunchAgent,
    launch_timeout: Duration,
) -> Result<(), SystemError> {
    let mut hosts: Vec<_> = hosts.filter(|host| host.origin == HostOrigin::User).collect();
    if is_one_series(hosts.iter().map(|host| host.name.as_str())) {
        return Ok(());
    }
    let identities = identify_hosts(&Vec::from_iter(hosts.iter().map(|host| &**host)));
    // The index of the first entry of each remote machine.
    let mut seen = HashSet::from([&HostIdentity::ThisMachine]);
    let indices = Vec::from_iter((0..hosts.len()).filter(|&index| seen.insert(&identities[index])));
    let logins = Vec::from_iter(indices.iter().map(|&index| hosts[index].name.clone()));
    // A name that only ssh can resolve may also be this machine.
    let is_unresolved = |identity| matches!(identity, &HostIdentity::Unresolved(_));
    if !identities.iter().any(is_unresolved) && is_one_series(logins.iter().map(String::as_str)) {
        return Ok(());
    }

    let answers = block_on(query_identities(&logins, launch_agent, launch_timeout))?;
    let mut name_by_answer: HashMap<_, _> =
        read_identity().map(|identity| (identity, get_hostname())).into_iter().collect();
    let mut name_by_identity = HashMap::new();
    for ((index, login), answer) in indices.into_iter().zip(logins).zip(answers) {
        if let Some(answer) = answer {
            let name = name_by_answer.entry(answer).or_insert_with(|| login.clone());
            name_by_identity.extend((*name != login).then(|| (&identities[index], name.clone())));
        }
    }
    for (host, identity) in hosts.iter_mut().zip(&identities) {
        if let Some(name) = name_by_identity.get(identity) {
            host.name.clone_from(name);
        }
    }
    Ok(())
}

/// Returns whether `names` differ only in the numbers of their first labels.
fn is_one_series<'a>(names: impl Iterator<Item = &'a str>) -> bool {
    let mut patterns = names.map(|name| {
        let name = normalize_name(name);
        if name.parse::<IpAddr>().is_ok() {
            return name;
        }
        let label = strip_domain(&name);
        label.replace(|c: char| c.is_ascii_digit(), "") + &name[label.len()..]
    });
    let first = patterns.next();
    patterns.all(|pattern| Some(pattern) == first)
}

/// Returns the identity of each of `logins` that answers within `time_limit`.
async fn query_identities(
    logins: &[String],
    launch_agent: &LaunchAgent,
    time_limit: Duration,
) -> Result<Vec<Option<String>>, SystemError> {
    let (permits, mut tasks) = (Rc::new(Semaphore::new(MAX_CONCURRENT_LOGINS)), JoinSet::new());
    for (index, login) in logins.iter().enumerate() {
        let mut command = launch_agent.build_subcommand(Some(login), IDENTIFY_SUBCOMMAND)?;
        command.process_group(0).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
        let permits = permits.clone();
        tasks.spawn_local(async move {
            let _permit = permits.acquire().await;
            let mut child = command.spawn().ok()?;
            let answer = timeout(time_limit, read_answer(child.stdout.take())).await;
            let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
            let _ = child.kill().and_then(|()| child.wait());
            Some((index, answer.ok()?))
        });
    }
    let mut answers = vec![None; logins.len()];
    for (index, answer) in tasks.join_all().await.into_iter().flatten() {
        answers[index] = answer;
    }
    Ok(answers)
}

async fn read_answer(output: Option<std::process::ChildStdout>) -> Option<String> {
    let output = to_async_reader(output?).ok()?.take(MAX_OUTPUT_BYTES);
    let mut lines = BufReader::new(output).split(b'\n');
    loop {
        let line = lines.next_segment().await.ok()??;
        if let Some((_, identity)) = String::from_utf8_lossy(&line).split_once(IDENTITY_MARKER) {
            return Some(identity.trim_end().to_owned());
        }
    }
}

#[test]
fn is_one_series_accepts_only_names_that_differ_in_their_numbers() {
    for (list, expected) in [
        ("n1 N02 me@n30", true),
        ("r1n1.site r2n1.site", true),
        ("10.0.0.1 10.0.0.1", true),
        ("n1 n1-ib", false),
        ("n1.net1 n1.net2", false),
        ("10.0.0.1 10.0.0.2", false),
    ] {
        assert_eq!(is_one_series(list.split(' ')), expected, "{list}");
    }
}
