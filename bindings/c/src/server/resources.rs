//! The `PMIx_server_*` calls that describe the system: resources, inventory, process sets and maps.

use wireup_abi::callbacks::{InfoCbFunc, OpCbFunc};
use wireup_client::Client;
use wireup_host::server::{decode_map, encode_map, get_hostname};
use wireup_topology::{Device, DeviceTypes, Discovery};
use wireup_types::{Info, Proc, Status, keys};

use super::{calls::get_server, read_directives, run_server_call};
use crate::Result;
use crate::boundary::{Context, Out, Str, guard, require};
use crate::calls::results::InfoCompletion;
use crate::heap::{Bytes, MallocString};
use crate::types::{CInfo, CProc, Element, checked_slice, read_infos, records::Regex, write_infos};

/// Adds job-level values to the namespaces that are registered after this call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn PMIx_server_register_resources(
    info: *const CInfo,
    ninfo: usize,
    callback: Option<OpCbFunc>,
    context: Context,
) -> Status {
    run_server_call(callback, context, || {
        // SAFETY: the caller's contract.
        let info = unsafe { read_infos(info, ninfo) }?;
        get_server().map(|server| server.register_resources(&info))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn PMIx_server_deregister_resources(
    info: *const CInfo,
    ninfo: usize,
    callback: Option<OpCbFunc>,
    context: Context,
) -> Status {
    run_server_call(callback, context, || {
        // SAFETY: the caller's contract.
        let info = unsafe { read_infos(info, ninfo) }?;
        get_server().map(|server| server.deregister_resources(&info))
    })
}

/// Describes this node and its network adapters as a `PMIX_NODE_INFO_ARRAY`.
fn build_inventory() -> Result<Info> {
    let machine = Discovery::run().map_err(|_| Status::ERR_NOT_AVAILABLE)?.machine;
    let is_adapter = |device: &Device| {
        device.types.first_among(DeviceTypes::NETWORK | DeviceTypes::OPENFABRICS).is_some()
    };
    let describe = |device: Device| {
        let mut fields = vec![Info::new(keys::FABRIC_DEVICE_NAME, device.name)];
        fields.extend(device.pci.map(|address| Info::new(keys::FABRIC_DEVICE_PCI_DEVID, address)));
        Info::new(keys::FABRIC_DEVICE, fields)
    };
    let devices = Vec::from_iter(machine.devices.into_iter().filter(is_adapter).map(describe));
    let node =
        vec![Info::new(keys::HOSTNAME, get_hostname()), Info::new(keys::FABRIC_DEVICES, devices)];
    Ok(Info::new(keys::NODE_INFO_ARRAY, node))
}

/// Discovers this node's network adapters with hwloc, on the progress thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn PMIx_server_collect_inventory(
    directives: *const CInfo,
    ndirectives: usize,
    callback: Option<InfoCbFunc>,
    context: Context,
) -> Status {
    guard(|| {
        // SAFETY: the caller's contract.
        get_server().and(unsafe { read_directives(directives, ndirectives, &[]) })?;
        require(callback)?;
        let start = |client: &Client| Ok(client.create_completed_call());
        InfoCompletion::Callback(callback, context)
            .run(start, |()| write_infos(&[build_inventory()?]))
            .into_result()
    })
}

/// Keeps what `PMIx_server_collect_inventory` has returned on any node, for the ranks to query.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn PMIx_server_deliver_inventory(
    info: *const CInfo,
    ninfo: usize,
    directives: *const CInfo,
    ndirectives: usize,
    callback: Option<OpCbFunc>,
    context: Context,
) -> Status {
    run_server_call(callback, context, || {
        // SAFETY: the caller's contract.
        let info = unsafe {
            read_directives(directives, ndirectives, &[]).and(read_directives(
                info,
                ninfo,
                &[keys::NODE_INFO_ARRAY],
            ))
        }?;
        get_server().map(|server| server.deliver_inventory(&info))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn PMIx_server_define_process_set(
    members: *const CProc,
    count: usize,
    name: Str,
) -> Status {
    guard(|| {
        // SAFETY: the caller's contract.
        let members = unsafe { checked_slice(members, count) }?.iter().map(CProc::to_proc);
        let members = members.collect::<Result<Vec<Proc>>>()?;
        require(members.first())?;
        get_server()?.define_process_set(name.name()?, &members);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn PMIx_server_delete_process_set(name: Str) -> Status {
    guard(|| get_server()?.delete_process_set(name.name()?))
}

/// Free the fields of `*regex` with `PMIx_Regex2_destruct`.
#[unsafe(no_mangle)]
unsafe extern "C" fn PMIx_generate_regex2(
    list: Str,
    info: *const CInfo,
    ninfo: usize,
    regex: Out<Regex>,
) -> Status {
    guard(|| {
        // SAFETY: the caller's contract.
        unsafe { read_directives(info, ninfo, &[]) }?;
        let map = encode_map(list.to_parsable_str()?) + "\0";
        let (encoding, text) = require(map.split_once(':'))?;
        regex.set(Regex {
            r#type: MallocString::new(encoding)?,
            bytes: Bytes::copy(text.as_bytes())?,
        })
    })
}

/// Free `*list` with `free`. An encoding that this library does not generate gives
/// `PMIX_ERR_NOT_SUPPORTED`.
#[unsafe(no_mangle)]
unsafe extern "C" fn PMIx_parse_regex2(
    regex: Option<&Regex>,
    info: *const CInfo,
    ninfo: usize,
    list: Out<MallocString>,
) -> Status {
    guard(|| {
        // SAFETY: the caller's contract.
        unsafe { read_directives(info, ninfo, &[]) }?;
        let map = require(regex)?.to_value()?;
        list.set(MallocString::new(decode_map(&map).ok_or(Status::ERR_NOT_SUPPORTED)?)?)
    })
}
