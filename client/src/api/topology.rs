//! The node's topology, device distances, and the reserved keys that are derived from them.

use wireup_protocol::{client::ClientRequest, frame, store::StoreKey};
use wireup_topology::{CpuSet, DeviceTypes, Discovery, Distance, Filter, Machine};
use wireup_types::{DataType, Encoded, Info, ProcId, Status, Value, keys};

use super::client::Client;
use crate::{directives::Directives, error::Result, pending::Pending, runtime::Runtime};

impl Client {
    /// Computes the distance from `cpus` to each device of `machine` (`PMIx_Compute_distances`).
    /// `DEVICE_TYPE` and `DEVICE_ID` select the devices.
    ///
    /// `machine` defaults to this node. `cpus` defaults to the calling thread's CPUs if `machine` is
    /// `None`, and otherwise to all CPUs. The result is `ERR_NOT_FOUND` if no device matches, and
    /// `ERR_BAD_PARAM` if the machine has none of the CPUs.
    pub fn distances(
        &self,
        machine: Option<&Machine>,
        cpus: Option<CpuSet>,
        info: &[Info],
    ) -> Result<Pending<Vec<Distance>>> {
        Directives::new(info, &[keys::DEVICE_TYPE, keys::DEVICE_ID])?;
        let filter = parse_filter(info).ok_or(Status::ERR_BAD_PARAM)?;
        let cpus = cpus.or_else(|| machine.is_none().then(get_thread_cpus)).unwrap_or_default();
        let runtime = &self.runtime;
        match machine {
            Some(machine) => {
                Ok(Pending::ready(runtime, compute_distances(runtime, machine, &cpus, &filter)))
            }
            None => with_topology(runtime, move |runtime, topology| {
                compute_distances(runtime, &topology.machine, &cpus, &filter)
            }),
        }
    }

    /// This node's topology, in hwloc's XML format.
    pub fn topology_xml(&self) -> Result<Pending<String>> {
        with_topology(&self.runtime, |_, topology| Ok(topology.xml.clone()))
    }
}

/// If `key` is derived from the topology or a binding, returns its value for `owner`. These values
/// exist only for processes on this node.
pub(super) fn derive_value(
    runtime: &Runtime,
    owner: ProcId,
    key: &str,
) -> Option<Result<Pending<Value>>> {
    let derive: fn(&Runtime, &Discovery, &CpuSet) -> Result<Value> = match key {
        keys::HWLOC_XML_V2 | keys::LOCAL_TOPO => |_, topology, _| Ok(topology.xml.as_str().into()),
        keys::TOPOLOGY2 => |_, topology, _| {
            Ok(Value::Record(DataType::TOPO, vec![topology.xml.as_str().into(), true.into()]))
        },
        keys::DEVICE_DISTANCES => |runtime, topology, cpus| {
            let distances =
                compute_distances(runtime, &topology.machine, cpus, &Filter::default())?;
            Ok(Value::Array(
                DataType::DEVICE_DIST,
                distances.into_iter().map(convert_distance).collect(),
            ))
        },
        keys::CPUSET_BITMAP => {
            let cpu_list = get_binding(runtime, owner)?.to_string();
            let bitmap = Value::Record(DataType::PROC_CPUSET, vec![cpu_list.into()]);
            return Some(Ok(Pending::ready(runtime, Ok(bitmap))));
        }
        _ => return None,
    };
    let owner = if owner.rank.is_valid() { owner } else { runtime.me.id };
    let node = runtime.resolver().with_job(owner.job, |job| job.proc_map.node_of(owner.rank))??;
    if node != runtime.me.node {
        return None;
    }
    let cpus = match owner == runtime.me.id {
        true => get_thread_cpus(),
        false => get_binding(runtime, owner).unwrap_or_default(),
    };
    Some(with_topology(runtime, move |runtime, topology| derive(runtime, topology, &cpus)))
}

fn compute_distances(
    runtime: &Runtime,
    machine: &Machine,
    cpus: &CpuSet,
    filter: &Filter,
) -> Result<Vec<Distance>> {
    let hostname = &runtime.me.job.hostnames[runtime.me.node.0 as usize];
    let distances = machine.distances(cpus, filter, hostname).ok_or(Status::ERR_BAD_PARAM)?;
    if distances.is_empty() { Err(Status::ERR_NOT_FOUND) } else { Ok(distances) }
}

/// Calls `read` with the node's topology, possibly with the state locked. The agent discovers the
/// topology once for all ranks; if it provides none, this process runs the discovery.
fn with_topology<T: Send + 'static>(
    runtime: &Runtime,
    read: impl FnOnce(&Runtime, &Discovery) -> Result<T> + Send + 'static,
) -> Result<Pending<T>> {
    let load_and_read = |runtime: &Runtime| {
        let topology = runtime.topology.get_or_init(|| {
            let decoded =
                read_node_store(runtime, &StoreKey::TOPOLOGY, |value| frame::decode(value.0).ok());
            decoded.or_else(|| Discovery::run().ok())
        });
        read(runtime, topology.as_ref().ok_or(Status::ERR_NOT_SUPPORTED)?)
    };
    if runtime.topology.get().is_some()
        || read_node_store(runtime, &StoreKey::TOPOLOGY, |_| Some(())).is_some()
    {
        return Ok(Pending::ready(runtime, load_and_read(runtime)));
    }
    Pending::from_request(
        runtime,
        &mut runtime.lock(),
        ClientRequest::Topology,
        move |runtime, _| load_and_read(runtime),
    )
}

fn read_node_store<R>(
    runtime: &Runtime,
    key: &StoreKey<'_>,
    read: impl FnOnce(Encoded<'_>) -> Option<R>,
) -> Option<R> {
    runtime.connection.read_stored(key, read).ok()??
}

/// Returns the CPUs to which the host has bound `owner`, a process on this node.
fn get_binding(runtime: &Runtime, owner: ProcId) -> Option<CpuSet> {
    let value =
        read_node_store(runtime, &StoreKey::new(owner, keys::CPUSET), |value| value.decode().ok())?;
    CpuSet::from_pmix(value.as_str()?).ok()
}

/// Returns the calling thread's affinity, or the empty set, which means all CPUs, on an error.
fn get_thread_cpus() -> CpuSet {
    CpuSet::of_this_thread().unwrap_or_default()
}

/// Reads `DEVICE_TYPE` and `DEVICE_ID`, which may be repeated. Returns `None` for a wrong type.
fn parse_filter(info: &[Info]) -> Option<Filter> {
    let mut filter = Filter::default();
    let mut types = 0;
    for Info { key, value, .. } in info {
        match &**key {
            keys::DEVICE_TYPE => types |= u64::try_from(value.as_integer()?).ok()?,
            keys::DEVICE_ID => filter.ids.push(value.as_str()?.to_owned()),
            _ => {}
        }
    }
    filter.types = (types != 0).then_some(DeviceTypes(types));
    Some(filter)
}

/// Builds a `pmix_device_distance_t`.
fn convert_distance(Distance { uuid, name, kind, min, max }: Distance) -> Value {
    let kind = Value::Code(DataType::DEVTYPE, kind.0);
    Value::Record(
        DataType::DEVICE_DIST,
        vec![uuid.into(), name.into(), kind, min.into(), max.into()],
    )
}
