//! Publishing, looking up and unpublishing.

use std::mem::ManuallyDrop;

use wireup_abi::callbacks::LookupCbFunc;
use wireup_client::{Published, Status};
use wireup_types::alloc_check;

use super::inline_wait::{DeliverResult, start_nonblocking};
use super::results::{get_partial_status, split_status};
use super::with_client;
use crate::Result;
use crate::boundary::{Context, guard, require, slice};
use crate::heap::{Argv, MallocArray};
use crate::types::records::Pdata;
use crate::types::{CInfo, CProc, CValue, Element, Key, Purpose, SizeEstimator, read_infos};

/// Copies a vector of keys.
pub fn read_keys(keys: &Argv) -> Result<Vec<String>> {
    SizeEstimator::check_items(std::slice::from_ref(keys), Purpose::Send)?;
    keys.iter_bytes().map(|key| require(String::from_utf8(key.into()).ok())).collect()
}

fn write_pdata(found: &Published) -> Result<Pdata> {
    let (proc, key) = (CProc::new(&found.publisher)?, Key::new(&found.key)?);
    Ok(Pdata { proc, key, value: CValue::from_value(&found.value)? })
}

export_blocking_and_nb! {
    PMIx_Publish, PMIx_Publish_nb()
    run_local |client, info| client.publish(info);

    PMIx_Unpublish, PMIx_Unpublish_nb(keys: ManuallyDrop<Argv>)
    run_local |client, info| client.unpublish(&read_keys(&keys)?, info);
}

/// Fills in the publisher and value of each entry of `data`. An entry whose key is not found gets
/// the type `PMIX_UNDEF`. Previous values are overwritten without being freed.
#[unsafe(no_mangle)]
unsafe extern "C" fn PMIx_Lookup(
    data: *mut Pdata,
    ndata: usize,
    info: *const CInfo,
    ninfo: usize,
) -> Status {
    guard(|| {
        let pending = with_client(|client| {
            client.may_block()?;
            // SAFETY: the caller's contract.
            let (data, info) = unsafe { (slice(data, ndata)?, read_infos(info, ninfo)?) };
            alloc_check::check_available(size_of_val(data))?;
            let keys = data.iter().map(|entry| entry.key.as_str()).collect::<Result<Vec<_>>>()?;
            client.lookup(&keys, &info)
        })?;
        let found = pending.wait()?;
        for index in 0..ndata {
            // SAFETY: the array was checked above. The caller owns an entry's previous contents.
            unsafe {
                let entry = data.add(index);
                match found.iter().find(|found| (*entry).key.equals(&found.key)) {
                    Some(found) => entry.write(write_pdata(found)?),
                    None => (&raw mut (*entry).value).write(CValue::default()),
                }
            }
        }
        get_partial_status(found.len(), ndata).into_result()
    })
}

/// The array that `callback` receives is valid only until the callback returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn PMIx_Lookup_nb(
    keys: ManuallyDrop<Argv>,
    info: *const CInfo,
    ninfo: usize,
    callback: Option<LookupCbFunc>,
    context: Context,
) -> Status {
    guard(|| {
        // SAFETY: the caller's contract.
        let (keys, info) = (read_keys(&keys)?, unsafe { read_infos(info, ninfo) }?);
        let callback = require(callback)?;
        start_nonblocking(|client| client.lookup(&keys, &info))?.deliver_result(move |found| {
            let (status, data) = split_status(found.and_then(|found| {
                let data = MallocArray::collect(found.iter().map(write_pdata))?;
                Ok((get_partial_status(found.len(), keys.len()), data))
            }));
            // SAFETY: the array has that length, and outlives the callback.
            unsafe { callback(status, data.as_ptr(), data.len(), context) }
        });
        Ok(())
    })
}
