//! The network adapters of the nodes whose inventory the resource manager has delivered.

use std::collections::HashMap;

use parking_lot::Mutex;
use wireup_protocol::upcall::UpcallQuery;
use wireup_types::{Info, Value, keys};

/// The value of `PMIX_FABRIC_DEVICES` for each host name.
#[derive(Default)]
pub(super) struct Inventory(Mutex<HashMap<String, Value>>);

impl Inventory {
    /// Keeps the devices in each `PMIX_NODE_INFO_ARRAY` of `info`.
    pub fn insert(&self, info: &[Info]) {
        let read_node = |node: &Info| {
            let find = |key| Some(&node.value.infos().find(|info| info.key == key)?.value);
            Some((find(keys::HOSTNAME)?.as_str()?.to_owned(), find(keys::FABRIC_DEVICES)?.clone()))
        };
        let nodes = info.iter().filter(|info| info.key == keys::NODE_INFO_ARRAY);
        self.0.lock().extend(nodes.filter_map(read_node));
    }

    /// Answers the first of `queries` that asks for the devices of a host, by default `local_host`.
    pub fn query(&self, local_host: &str, queries: &[UpcallQuery]) -> Option<Info> {
        let asks_for_devices =
            |(names, _): &&UpcallQuery| names.iter().any(|key| key == keys::FABRIC_DEVICES);
        let (_, qualifiers) = queries.iter().find(asks_for_devices)?;
        let host =
            Info::find(qualifiers, keys::HOSTNAME).map_or(Some(local_host), Value::as_str)?;
        Some(Info::new(keys::FABRIC_DEVICES, self.0.lock().get(host)?.clone()))
    }
}
