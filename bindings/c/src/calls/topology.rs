//! Topologies, bindings and device distances.

use std::ptr;

use wireup_abi::callbacks::DeviceDistCbFunc;
use wireup_client::topology::hwloc::{Source, Topology};
use wireup_client::topology::{CpuSet, Distance, Locality};
use wireup_client::{Client, Pending, Status};

use super::inline_wait::{DeliverResult, start_nonblocking};
use super::results::release_box;
use super::{session, with_client};
use crate::Result;
use crate::boundary::{Context, Out, Str, guard, require, to_status};
use crate::heap::{MallocArray, MallocString};
use crate::types::hwloc::{CCpuset, CTopology, LOCAL_TOPOLOGY, convert_hwloc_error};
use crate::types::records::DeviceDistance;
use crate::types::scalars::{DeviceType, U16};
use crate::types::{CInfo, read_infos};

type Distances = MallocArray<DeviceDistance>;

const CPUBIND_PROCESS: u8 = 0;
const CPUBIND_THREAD: u8 = 1;

/// Loads the topology from the agent's XML, or by discovery in a process that is not a client.
fn load_local_topology() -> Result<&'static Topology> {
    if let Some(topology) = LOCAL_TOPOLOGY.get() {
        return Ok(topology);
    }
    let xml = session::get_client().ok().map(|client| client.topology_xml()?.wait()).transpose()?;
    let source = xml.as_ref().map_or(Source::ThisMachine, |xml| Source::LocalXml(xml.as_ref()));
    let topology = Topology::load(source).map_err(convert_hwloc_error)?;
    Ok(LOCAL_TOPOLOGY.get_or_init(|| topology))
}

/// The library owns the hwloc topology. `PMIx_Topology_destruct` frees only the `source` string.
#[unsafe(no_mangle)]
pub extern "C" fn PMIx_Load_topology(topology: Option<&mut CTopology>) -> Status {
    guard(|| require(topology)?.fill(load_local_topology()?))
}

/// Leaves `topology` constructed, so a second call is harmless.
#[unsafe(no_mangle)]
pub extern "C" fn PMIx_Topology_destruct(topology: Option<&mut CTopology>) {
    drop(topology.map(std::mem::take));
}

#[unsafe(no_mangle)]
pub extern "C" fn PMIx_Get_cpuset(cpuset: Option<&mut CCpuset>, envelope: u8) -> Status {
    guard(|| {
        let cpus = match envelope {
            CPUBIND_PROCESS => CpuSet::of_this_process(),
            CPUBIND_THREAD => CpuSet::of_this_thread(),
            _ => return Err(Status::ERR_BAD_PARAM),
        };
        require(cpuset)?.fill(&cpus.map_err(|_| Status::ERR_NOT_FOUND)?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn PMIx_Parse_cpuset_string(string: Str, cpuset: Out<CCpuset>) -> Status {
    guard(|| {
        cpuset.set(CCpuset::new(&require(CpuSet::from_pmix(string.to_parsable_str()?).ok())?)?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn PMIx_Get_relative_locality(first: Str, other: Str, shared: Out<u16>) -> Status {
    guard(|| {
        shared
            .set(require(Locality::between(first.to_parsable_str()?, other.to_parsable_str()?))?.0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_server_generate_cpuset_string(
    cpuset: Option<&CCpuset>,
    string: Out<MallocString>,
) -> Status {
    guard(|| string.set(MallocString::new(require(require(cpuset)?.cpus()?)?.to_pmix())?))
}

/// The string is NULL for a process that is not bound.
#[unsafe(no_mangle)]
extern "C" fn PMIx_server_generate_locality_string(
    cpuset: Option<&CCpuset>,
    string: Out<MallocString>,
) -> Status {
    guard(|| match require(cpuset)?.cpus()? {
        Some(cpus) if (1..CpuSet::LIMIT).contains(&cpus.len()) => {
            string.set(MallocString::new(load_local_topology()?.machine().locality(&cpus))?)
        }
        _ => string.set(MallocString::default()),
    })
}

/// # Safety
/// As for [`read_infos`].
unsafe fn start_distances(
    client: &Client,
    topology: Option<&CTopology>,
    cpuset: Option<&CCpuset>,
    info: *const CInfo,
    ninfo: usize,
) -> Result<Pending<Vec<Distance>>> {
    // The client has already parsed the local topology.
    let other = topology
        .filter(|topology| !topology.is_local_topology())
        .map_or(Ok(None), CTopology::borrow)?;
    let is_this_machine = other.as_ref().is_some_and(|topology| topology.is_this_machine());
    let machine = other.map(|topology| topology.machine());
    let cpus = match cpuset.map_or(Ok(None), CCpuset::cpus)? {
        None if is_this_machine => CpuSet::of_this_thread().ok(),
        cpus => cpus,
    };
    // SAFETY: the caller's contract.
    client.distances(machine.as_ref(), cpus, &unsafe { read_infos(info, ninfo) }?)
}

fn write_distances(rows: Vec<Distance>) -> Result<Distances> {
    MallocArray::collect(rows.into_iter().map(|row| {
        Ok(DeviceDistance {
            uuid: MallocString::new(row.uuid)?,
            osname: MallocString::new(row.name)?,
            r#type: DeviceType(row.kind.0),
            mindist: U16(row.min),
            maxdist: U16(row.max),
        })
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn PMIx_Compute_distances(
    topology: Option<&CTopology>,
    cpuset: Option<&CCpuset>,
    info: *const CInfo,
    ninfo: usize,
    distances: Out<*mut DeviceDistance>,
    count: Out<usize>,
) -> Status {
    guard(|| {
        distances.set(ptr::null_mut()).and(count.set(0))?;
        // SAFETY: the caller's contract.
        let rows = with_client(|client| unsafe {
            start_distances(client, topology, cpuset, info, ninfo)
        })?;
        let rows = write_distances(rows.wait()?)?;
        count.set(rows.len()).and(distances.set(rows.into_raw()))
    })
}

/// The array that `callback` receives stays valid until you call its release function, which is
/// never NULL. You may call that from any thread at any time, even after `PMIx_Finalize`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn PMIx_Compute_distances_nb(
    topology: Option<&CTopology>,
    cpuset: Option<&CCpuset>,
    info: *const CInfo,
    ninfo: usize,
    callback: Option<DeviceDistCbFunc>,
    context: Context,
) -> Status {
    guard(|| {
        let callback = require(callback)?;
        // SAFETY: the caller's contract.
        let rows = start_nonblocking(|client| unsafe {
            start_distances(client, topology, cpuset, info, ninfo)
        })?;
        rows.deliver_result(move |rows| {
            let rows = rows.and_then(write_distances);
            let (status, rows) = (to_status(&rows), rows.ok().map(Box::new));
            let (array, count) =
                rows.as_ref().map_or((ptr::null_mut(), 0), |rows| (rows.as_ptr(), rows.len()));
            let owner = rows.map_or(ptr::null_mut(), Box::into_raw).cast();
            // SAFETY: `array` has `count` items, and lives until `owner` is released.
            unsafe {
                callback(status, array, count, context, Some(release_box::<Distances>), owner)
            };
        });
        Ok(())
    })
}
