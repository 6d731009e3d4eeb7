//! Queries and credentials.

use std::mem::ManuallyDrop;

use wireup_abi::callbacks::{CredentialCbFunc, InfoCbFunc, ValidationCbFunc};
use wireup_client::{Client, Info, Query, Status, keys, query_library};

use super::attachment::call_as_tool;
use super::directory::read_keys;
use super::inline_wait::{DeliverResult, start_nonblocking};
use super::results::{InfoCompletion, get_partial_status, split_status, write_results};
use super::with_client;
use crate::boundary::{Context, Out, guard, require, run_guarded};
use crate::heap::Bytes;
use crate::types::{
    CInfo, Purpose, SizeEstimator, checked_slice, read_infos, records, write_infos,
};

/// # Safety
/// The array has its count of items.
unsafe fn run_query(
    queries: *const records::Query,
    count: usize,
    completion: InfoCompletion,
) -> Status {
    let read_query = |query: &records::Query| {
        let qualifiers = query.qualifiers.items()?.iter().map(CInfo::to_info);
        Ok(Query {
            keys: read_keys(&query.keys)?,
            qualifiers: qualifiers.collect::<crate::Result<_>>()?,
        })
    };
    // SAFETY: the caller's contract.
    let queries =
        run_guarded(|| unsafe { checked_slice(queries, count) }?.iter().map(read_query).collect());
    let queries: Vec<Query> = match queries {
        Ok(queries) => queries,
        Err(status) => return status,
    };
    let keys = || queries.iter().flat_map(|query| &query.keys);
    let key_count = keys().count();
    // Keys that describe only the library may be queried before `PMIx_Init`.
    let library_results: Option<Vec<_>> =
        keys().map(|key| Some(Info::new(key.clone(), query_library(key)?))).collect();
    match (&completion, library_results) {
        (InfoCompletion::Blocking(infos, count), Some(results)) if key_count > 0 => {
            guard(|| write_results(infos, count, || write_infos(&results)))
        }
        (InfoCompletion::Callback(None, _), _) => Status::ERR_BAD_PARAM,
        _ => completion.run_with_status(
            |client| {
                call_as_tool(client, |tool| tool.query(&queries))
                    .unwrap_or_else(|| client.query(&queries))
            },
            move |results| get_partial_status(results.len(), key_count),
            |results| write_infos(&results),
        ),
    }
}

/// Returns `PMIX_ERR_PARTIAL_SUCCESS` if only some keys have a result. Free `*results` with
/// `PMIX_INFO_FREE`.
#[unsafe(no_mangle)]
unsafe extern "C" fn PMIx_Query_info(
    queries: *const records::Query,
    nqueries: usize,
    results: Out<*mut CInfo>,
    nresults: Out<usize>,
) -> Status {
    // SAFETY: the caller's contract.
    unsafe { run_query(queries, nqueries, InfoCompletion::Blocking(results, nresults)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn PMIx_Query_info_nb(
    queries: *const records::Query,
    nqueries: usize,
    callback: Option<InfoCbFunc>,
    context: Context,
) -> Status {
    // SAFETY: the caller's contract.
    unsafe { run_query(queries, nqueries, InfoCompletion::Callback(callback, context)) }
}

/// Free `*credential` with `PMIX_BYTE_OBJECT_DESTRUCT`.
#[unsafe(no_mangle)]
unsafe extern "C" fn PMIx_Get_credential(
    info: *const CInfo,
    ninfo: usize,
    credential: Out<Bytes>,
) -> Status {
    guard(|| {
        credential.set(Bytes::default())?;
        // SAFETY: the caller's contract.
        let info = unsafe { read_infos(info, ninfo) }?;
        credential.set(Bytes::copy(&with_client(|client| client.credential(&info))?.wait()?)?)
    })
}

/// The callback owns the credential's bytes: free them with `PMIX_BYTE_OBJECT_DESTRUCT`. The infos
/// are valid only until it returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn PMIx_Get_credential_nb(
    info: *const CInfo,
    ninfo: usize,
    callback: Option<CredentialCbFunc>,
    context: Context,
) -> Status {
    guard(|| {
        // SAFETY: the caller's contract.
        let (callback, info) = (require(callback)?, unsafe { read_infos(info, ninfo) }?);
        start_nonblocking(|client| client.credential(&info))?.deliver_result(move |credential| {
            let (status, (info, bytes)) = split_status(credential.and_then(|credential| {
                let info = write_infos(&[Info::new(keys::CRED_TYPE, Client::CREDENTIAL_TYPE)])?;
                Ok((Status::SUCCESS, (info, Bytes::copy(&credential)?)))
            }));
            let mut bytes = ManuallyDrop::new(bytes);
            // SAFETY: the array has that length, and outlives the callback.
            unsafe { callback(status, &raw mut *bytes, info.as_ptr(), info.len(), context) }
        });
        Ok(())
    })
}

fn read_credential(credential: Option<&Bytes>) -> crate::Result<&[u8]> {
    let credential = require(credential)?;
    SizeEstimator::check_items(std::slice::from_ref(credential), Purpose::Put)
        .and(credential.items())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn PMIx_Validate_credential(
    credential: Option<&Bytes>,
    info: *const CInfo,
    ninfo: usize,
    results: Out<*mut CInfo>,
    nresults: Out<usize>,
) -> Status {
    let start = |client: &Client| {
        // SAFETY: the caller's contract.
        client.validate(read_credential(credential)?, &unsafe { read_infos(info, ninfo) }?)
    };
    InfoCompletion::Blocking(results, nresults).run(start, |results| write_infos(&results))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn PMIx_Validate_credential_nb(
    credential: Option<&Bytes>,
    info: *const CInfo,
    ninfo: usize,
    callback: Option<ValidationCbFunc>,
    context: Context,
) -> Status {
    guard(|| {
        // SAFETY: the caller's contract.
        let (callback, info) = (require(callback)?, unsafe { read_infos(info, ninfo) }?);
        let credential = read_credential(credential)?;
        start_nonblocking(|client| client.validate(credential, &info))?.deliver_result(
            move |owner_info| {
                let (status, info) = split_status(
                    owner_info.and_then(|info| Ok((Status::SUCCESS, write_infos(&info)?))),
                );
                // SAFETY: the array has that length, and outlives the callback.
                unsafe { callback(status, info.as_ptr(), info.len(), context) }
            },
        );
        Ok(())
    })
}
