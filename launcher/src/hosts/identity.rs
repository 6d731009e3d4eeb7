//! Determines which host names denote the same machine, and which denote this one.

use std::{
    collections::{HashMap, HashSet},
    iter,
    net::{IpAddr, ToSocketAddrs, UdpSocket},
    sync::{
        atomic::{AtomicUsize, Ordering},
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::Duration,
};

use super::{Host, HostOrigin, get_hostname};

/// How many names are resolved concurrently.
const RESOLVER_THREAD_COUNT: usize = 16;
/// How long one thread resolves names alone.
const SERIAL_RESOLUTION_TIMEOUT: Duration = Duration::from_millis(3);

/// What a host name denotes. Hosts with equal identities are one node.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum HostIdentity {
    ThisMachine,
    /// A separate node on this machine.
    LocalNode(String),
    /// Another machine, identified by the first of its addresses that was seen.
    Address(IpAddr),
    /// Another machine, whose name perhaps only ssh can resolve.
    Unresolved(String),
}

/// Returns the identity of each of `hosts`.
pub fn identify_hosts(hosts: &[&Host]) -> Vec<HostIdentity> {
    let own_name = get_hostname().to_ascii_lowercase();
    let names: Vec<String> = hosts.iter().map(|host| normalize_name(&host.name)).collect();
    // A name that only shares this machine's first label may belong to another domain.
    let is_own_name = |name: &str| ["localhost", &own_name].contains(&name);
    let names_to_resolve: HashSet<&str> = (hosts.iter().zip(&names))
        .filter(|(host, name)| host.origin == HostOrigin::User && !is_own_name(name))
        .map(|(_, name)| name.as_str())
        .collect();
    let addresses_by_name = resolve_names(&Vec::from_iter(names_to_resolve));
    let listed_names: HashSet<&str> = names.iter().map(String::as_str).collect();

    let mut canonical_addresses = HashMap::new();
    let mut identify_name = |name: &str| {
        // A full name that does not resolve is an alias of its short form, if that is listed too.
        let is_alias =
            !addresses_by_name.contains_key(name) && listed_names.contains(strip_domain(name));
        let name = if is_alias { strip_domain(name) } else { name };
        match addresses_by_name.get(name) {
            _ if is_own_name(name) => HostIdentity::ThisMachine,
            Some(addresses) if addresses.iter().copied().any(is_own_address) => {
                HostIdentity::ThisMachine
            }
            Some(addresses) => {
                let known = addresses.iter().find_map(|address| canonical_addresses.get(address));
                let canonical = *known.unwrap_or(&addresses[0]);
                canonical_addresses.extend(addresses.iter().map(|&address| (address, canonical)));
                HostIdentity::Address(canonical)
            }
            None if name == strip_domain(&own_name) => HostIdentity::ThisMachine,
            None => HostIdentity::Unresolved(name.to_owned()),
        }
    };
    (hosts.iter().zip(&names))
        .map(|(host, name)| match host.origin {
            HostOrigin::LocalNode if !is_own_name(name) => HostIdentity::LocalNode(name.clone()),
            _ => identify_name(name),
        })
        .collect()
}

/// Removes a leading `user@`.
pub fn strip_user(name: &str) -> &str {
    name.split_once('@').map_or(name, |(_user, host)| host)
}

/// Removes the domain, unless `name` is an IP address.
pub fn strip_domain(name: &str) -> &str {
    match name.split_once('.') {
        Some((label, _domain)) if name.parse::<IpAddr>().is_err() => label,
        _ => name,
    }
}

/// Removes the user, the trailing dot and the case.
pub fn normalize_name(name: &str) -> String {
    strip_user(name).trim_end_matches('.').to_ascii_lowercase()
}

/// Returns the addresses of each of `names` that has any.
fn resolve_names<'a>(names: &[&'a str]) -> HashMap<&'a str, Vec<IpAddr>> {
    let resolve_name = |&name: &&'a str| {
        let addresses = Vec::from_iter((name, 0).to_socket_addrs().ok()?.map(|socket| socket.ip()));
        (!addresses.is_empty()).then_some((name, addresses))
    };
    let next_index = AtomicUsize::new(0);
    let resolve_remaining = || {
        let remaining = iter::from_fn(|| names.get(next_index.fetch_add(1, Ordering::Relaxed)));
        Vec::from_iter(remaining.filter_map(resolve_name))
    };
    let (first_sender, first_exit) = mpsc::channel::<()>();
    thread::scope(|scope| {
        let spawn_resolver = |sender: Option<mpsc::Sender<()>>| {
            let run_resolver = || (resolve_remaining(), sender).0;
            thread::Builder::new().spawn_scoped(scope, run_resolver).ok()
        };
        let mut resolvers =
            Vec::from_iter(names.first().and_then(|_| spawn_resolver(Some(first_sender))));
        // `/etc/hosts` and a local cache answer in less time than a thread takes to start.
        if !resolvers.is_empty()
            && first_exit.recv_timeout(SERIAL_RESOLUTION_TIMEOUT) == Err(RecvTimeoutError::Timeout)
        {
            let thread_count = names.len().min(RESOLVER_THREAD_COUNT);
            resolvers.extend((1..thread_count).filter_map(|_| spawn_resolver(None)));
        }
        let results = resolvers.into_iter().flat_map(|thread| thread.join().unwrap_or_default());
        // Names remain only if no thread could be started.
        Vec::from_iter(results).into_iter().chain(resolve_remaining()).collect()
    })
}

/// Queries the routing table: the route to a local address has that address as its source.
/// Connecting a UDP socket sends nothing.
fn is_own_address(address: IpAddr) -> bool {
    let unspecified: IpAddr = if address.is_ipv4() { [0u8; 4].into() } else { [0u8; 16].into() };
    let find_source = || {
        let socket = UdpSocket::bind((unspecified, 0))?;
        socket.connect((address, 9))?;
        socket.local_addr()
    };
    address.is_loopback() || find_source().is_ok_and(|source| source.ip() == address)
}
