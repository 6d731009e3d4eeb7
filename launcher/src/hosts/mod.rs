//! The machines that a job may use: from `--host`, a host file, an allocation or this machine.

mod aliases;
mod allocation;
mod attributes;
mod errors;
mod filter;
pub(crate) mod identity;
mod list;
mod ranges;

pub(crate) use ranges::expand_list;

use std::num::NonZeroU16;

pub use aliases::{IDENTIFY_SUBCOMMAND, print_identity, rename_aliases};
pub use allocation::{is_inside_lsf, is_inside_slurm, read_allocation};
pub use errors::HostListError;
pub use filter::{assign_allocated_slots, exclude_this_machine, select_hosts};
pub(crate) use list::read_host_names;
pub use list::{parse_list, read_file};

/// The maximum number of hosts in one list.
pub const MAX_HOSTS: usize = 1 << 17;
/// The maximum length of a host's name, including `user@`.
const MAX_NAME_BYTES: usize = wireup_types::MAX_NAME_LEN;
/// The maximum size of a host file.
const MAX_FILE_BYTES: u64 = 16 << 20;

/// One entry of a host list. Several entries may name the same machine.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Host {
    /// As the user wrote it, optionally prefixed with `user@`.
    pub name: String,
    /// How many ranks it receives before the next host receives any.
    pub slots: u32,
    /// Its slots were not stated, so it also accepts the ranks that find no free slot.
    pub may_oversubscribe: bool,
    /// The most ranks that it accepts, even if oversubscription is allowed.
    pub max_slots: Option<u32>,
    /// The port of its ssh server.
    pub port: Option<NonZeroU16>,
    /// Where the name comes from.
    pub origin: HostOrigin,
}

/// Where a host's name comes from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum HostOrigin {
    /// The user wrote it, so other names in the list may be aliases of the same machine.
    #[default]
    User,
    /// A scheduler supplied it, and uses no other name for that machine.
    Scheduler,
    /// It is a separate node on this machine.
    LocalNode,
}

/// Returns this machine, with a slot for each CPU that this process may use.
pub fn list_this_machine() -> Vec<Host> {
    vec![create_local_node(get_hostname(), count_cpus())]
}

/// Returns `count` nodes on this machine, each with a distinct name.
pub fn list_local_nodes(count: u32) -> Vec<Host> {
    // MPI libraries strip the domain, so the names must differ before it.
    let hostname = get_hostname();
    let prefix = identity::strip_domain(&hostname);
    (0..count).map(|index| create_local_node(format!("{prefix}-{index}"), 1)).collect()
}

fn create_local_node(name: String, slots: u32) -> Host {
    Host { name, slots, may_oversubscribe: true, origin: HostOrigin::LocalNode, ..Host::default() }
}

/// Returns the name of this machine.
pub fn get_hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Returns the number of CPUs that this process may use.
pub fn count_cpus() -> u32 {
    rustix::thread::sched_getaffinity(None).map_or(1, |cpus| cpus.count())
}
