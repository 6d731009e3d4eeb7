//! Selects hosts from a list.

use std::{collections::HashMap, iter};

use super::{
    Host, HostListError,
    identity::{HostIdentity, identify_hosts},
};

/// Returns the hosts of `available` that `selected` names, in the order of `selected`. A host keeps
/// its slots, unless `selected` states fewer or `available` states none.
pub fn select_hosts(available: &[Host], selected: &[Host]) -> Result<Vec<Host>, HostListError> {
    let identities = identify_hosts(&Vec::from_iter(available.iter().chain(selected)));
    let (available_identities, selected_identities) = identities.split_at(available.len());
    let available: HashMap<_, _> =
        merge_entries(available, available_identities).into_iter().collect();
    let select_host = |(identity, request): (_, Host)| {
        let host = available.get(identity).ok_or(HostListError::NotInHostFile(request.name))?;
        let slots = match (request.may_oversubscribe, host.may_oversubscribe) {
            (true, _) => return Ok(host.clone()),
            (false, true) => request.slots,
            (false, false) => request.slots.min(host.slots),
        };
        Ok(Host { slots, may_oversubscribe: false, ..host.clone() })
    };
    merge_entries(selected, selected_identities).into_iter().map(select_host).collect()
}

/// Gives each of `hosts` that is listed once without slots the slots that it has in `allocation`.
pub fn assign_allocated_slots(hosts: &[Host], allocation: &[Host]) -> Vec<Host> {
    let identities = identify_hosts(&Vec::from_iter(allocation.iter().chain(hosts)));
    let (allocated_identities, identities) = identities.split_at(allocation.len());
    let allocation: HashMap<_, _> =
        merge_entries(allocation, allocated_identities).into_iter().collect();
    let merged: HashMap<_, _> = merge_entries(hosts, identities).into_iter().collect();
    let assign_slots = |(host, identity): (&Host, _)| match allocation.get(identity) {
        Some(allocated) if merged[identity].may_oversubscribe => {
            Host { slots: allocated.slots, may_oversubscribe: false, ..host.clone() }
        }
        _ => host.clone(),
    };
    iter::zip(hosts, identities).map(assign_slots).collect()
}

/// Removes the entries that name this machine.
pub fn exclude_this_machine(hosts: Vec<Host>) -> Result<Vec<Host>, HostListError> {
    let identities = identify_hosts(&Vec::from_iter(&hosts));
    let is_remote = |identity: &HostIdentity| {
        !matches!(identity, HostIdentity::ThisMachine | HostIdentity::LocalNode(_))
    };
    let entries = iter::zip(hosts, identities).filter(|(_, identity)| is_remote(identity));
    let remote_hosts = Vec::from_iter(entries.map(|(host, _)| host));
    if remote_hosts.is_empty() { Err(HostListError::NoRemoteHost) } else { Ok(remote_hosts) }
}

/// Sums the entries of each machine. Repeating a name states its slots.
fn merge_entries<'a>(
    hosts: &[Host],
    identities: &'a [HostIdentity],
) -> Vec<(&'a HostIdentity, Host)> {
    let mut merged: Vec<(_, Host)> = Vec::new();
    let mut indices = HashMap::new();
    for (host, identity) in iter::zip(hosts, identities) {
        let index = *indices.entry(identity).or_insert(merged.len());
        match merged.get_mut(index) {
            Some((_, total)) => {
                total.slots = total.slots.saturating_add(host.slots);
                total.max_slots =
                    total.max_slots.zip(host.max_slots).map(|(sum, max)| sum.saturating_add(max));
                total.may_oversubscribe = false;
            }
            None => merged.push((identity, host.clone())),
        }
    }
    merged
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hosts::{HostOrigin, list::format_hosts, parse_list};

    /// Returns hosts whose names are not resolved.
    fn parse_hosts(list: &str) -> Vec<Host> {
        let mark_allocated = |host| Host { origin: HostOrigin::Scheduler, ..host };
        parse_list(list).unwrap().into_iter().map(mark_allocated).collect()
    }

    #[test]
    fn select_hosts_keeps_the_slots_unless_fewer_are_stated() {
        let available = parse_hosts("a:4,b,c,c,me@d:2");
        for (selected, expected) in [
            ("d,A", "me@d*2 a*4"),
            ("a:2,b:3", "a*2 b*3"),
            ("a:9,b,c", "a*4 b c*2"),
            ("a,a,a", "a*3"),
        ] {
            let hosts = select_hosts(&available, &parse_hosts(selected)).unwrap();
            assert_eq!(format_hosts(&hosts), expected, "{selected}");
        }
        let error = select_hosts(&available, &parse_hosts("a,e")).unwrap_err();
        assert_eq!(error.to_string(), "--host names e, which the host file does not list");
    }

    #[test]
    fn exclude_this_machine_fails_if_no_host_remains() {
        let hosts = exclude_this_machine(parse_hosts("localhost:2,node-b")).unwrap();
        assert_eq!(format_hosts(&hosts), "node-b");
        let error = exclude_this_machine(parse_hosts("localhost"));
        assert!(matches!(error, Err(HostListError::NoRemoteHost)));
    }
}
