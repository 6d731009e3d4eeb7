//! Passes calls to a resource manager that performs them itself.
//!
//! Each `forward_*` method returns `None` if the call is not for the resource manager.

use std::{
    ops::RangeInclusive,
    sync::Arc,
    time::{Duration, Instant},
};

use wireup_protocol::{
    service::{HostRequest, Published, ServiceRequest, ServiceResponse},
    upcall::{UPCALLS_KEY, Upcall, UpcallKind},
};
use wireup_types::{BString, DataType, Info, Proc, Range, Rank, Status, Value, keys};

use super::request::request_service;
use crate::{
    api::{client::Client, get::peek_value},
    directives::Directives,
    error::Result,
    pending::Pending,
    procs::Procs,
};

/// How long `PMIx_Finalize` waits for the resource manager to complete `client_finalized`.
const FINALIZE_TIMEOUT: Duration = Duration::from_secs(2);

/// How long a collective waits for the resource manager to register a namespace that it names.
const REGISTRATION_TIMEOUT: Duration = Duration::from_secs(2);
const REGISTRATION_POLL_INTERVAL: Duration = Duration::from_millis(5);

/// The query keys that the server library answers.
const SERVER_KEYS: &[&str] = &[
    keys::QUERY_NUM_PSETS,
    keys::QUERY_PSET_NAMES,
    keys::QUERY_PSET_MEMBERSHIP,
    keys::FABRIC_DEVICES,
];
/// The codes from `PMIX_EVENT_SYS_OTHER` to `PMIX_EVENT_SYS_BASE`.
const SYSTEM_EVENT_CODES: RangeInclusive<i32> = -330..=-230;
/// The query keys of which a resource manager knows nothing.
const LIBRARY_KEYS: &[&str] = &[
    keys::QUERY_NUM_GROUPS,
    keys::QUERY_GROUP_NAMES,
    keys::QUERY_GROUP_MEMBERSHIP,
    keys::QUERY_STABLE_ABI_VERSION,
    keys::QUERY_PROVISIONAL_ABI_VERSION,
];

type Forwarded<T> = Option<Result<Pending<T>>>;

/// Builds an array as a field of a `PMIX_APP` record.
pub(super) fn build_string_array(strings: &[BString]) -> Value {
    Value::Array(DataType::STRING, strings.iter().cloned().map(Value::String).collect())
}

fn copy_keys(names: &[impl AsRef<str>]) -> Vec<String> {
    names.iter().map(|name| name.as_ref().into()).collect()
}

impl Client {
    fn has_upcall(&self, kind: UpcallKind) -> bool {
        let namespace = &self.me().namespace;
        let bits = peek_value(&self.runtime, namespace, Rank::WILDCARD, UPCALLS_KEY, |value| {
            value.decode().ok()
        });
        matches!(bits, Some(Some(Value::U32(bits))) if bits & kind.to_bit() != 0)
    }

    fn forward<T: Send + 'static>(
        &self,
        kind: UpcallKind,
        info: &[Info],
        build_upcall: impl FnOnce() -> Upcall,
        convert: fn(ServiceResponse) -> Option<T>,
    ) -> Forwarded<T> {
        self.has_upcall(kind).then(|| {
            let request = ServiceRequest::Host(HostRequest::Upcall(build_upcall()));
            let timeout = Directives::unchecked(info).get_timeout()?;
            request_service(&self.runtime, request, timeout, move |_, response| convert(response))
        })
    }

    /// Repeats `start` while it fails for an unknown namespace among `procs`, for a bounded time. A
    /// resource manager may start the ranks of one namespace before it registers the next.
    #[inline]
    pub(crate) fn retry_until_registered<T>(
        &self,
        procs: &(impl Procs + ?Sized),
        start: impl Fn() -> Result<T>,
    ) -> Result<T> {
        let mut deadline = None;
        loop {
            match start() {
                Err(Status::ERR_NOT_FOUND)
                    if self.has_upcall(UpcallKind::DescribeNamespace)
                        && Instant::now()
                            < *deadline
                                .get_or_insert_with(|| Instant::now() + REGISTRATION_TIMEOUT) =>
                {
                    match procs.each(|namespace, _| self.import_namespace(namespace)) {
                        Ok(()) | Err(Status::ERR_NOT_FOUND) => {}
                        Err(status) => return Err(status),
                    }
                    std::thread::sleep(REGISTRATION_POLL_INTERVAL);
                }
                result => return result,
            }
        }
    }

    /// Makes `name` known to this process, if it is a namespace that only the resource manager knows.
    #[cold]
    fn import_namespace(&self, name: &str) -> Result<()> {
        let resolver = self.runtime.resolver();
        if resolver.find_job(name).is_some() || self.runtime.lock().groups.is_name_in_use(name) {
            return Ok(());
        }
        let build_upcall = || Upcall::DescribeNamespace(name.into());
        let forwarded = self.forward(
            UpcallKind::DescribeNamespace,
            &[],
            build_upcall,
            |response| match response {
                ServiceResponse::JobInfo(info) => Some(info),
                _ => None,
            },
        );
        resolver.add_foreign_job(*forwarded.ok_or(Status::ERR_NOT_FOUND)??.wait()?)
    }

    /// Asks the resource manager to report those of `codes` that only it can detect.
    pub(crate) fn forward_event_registration(&self, codes: &[Status]) {
        let codes = codes.iter().copied().filter(|code| SYSTEM_EVENT_CODES.contains(&code.0));
        let codes = Vec::from_iter(codes);
        if !codes.is_empty() {
            let build_upcall = || Upcall::RegisterEvents(codes, Vec::new());
            drop(self.forward(UpcallKind::RegisterEvents, &[], build_upcall, |_| Some(())));
        }
    }

    /// A failure of the upcall does not keep the rank from finalizing.
    pub(crate) fn wait_for_finalize_upcall(&self) {
        let upcall = self.forward(UpcallKind::Finalize, &[], || Upcall::Finalize, |_| Some(()));
        if let Some(Ok(pending)) = upcall {
            drop(pending.wait_until(Instant::now() + FINALIZE_TIMEOUT));
        }
    }

    pub(super) fn forward_publish(&self, info: &[Info]) -> Forwarded<()> {
        self.forward(UpcallKind::Publish, info, || Upcall::Publish(info.into()), |_| Some(()))
    }

    pub(super) fn forward_lookup(
        &self,
        names: &[impl AsRef<str>],
        info: &[Info],
    ) -> Forwarded<Vec<Published>> {
        let build_upcall = || Upcall::Lookup(copy_keys(names), info.into());
        self.forward(UpcallKind::Lookup, info, build_upcall, |response| match response {
            ServiceResponse::Found(found) => Some(found),
            _ => None,
        })
    }

    pub(super) fn forward_unpublish(
        &self,
        names: &[impl AsRef<str>],
        info: &[Info],
    ) -> Forwarded<()> {
        let build_upcall = || Upcall::Unpublish(copy_keys(names), info.into());
        self.forward(UpcallKind::Unpublish, info, build_upcall, |_| Some(()))
    }

    pub(super) fn forward_spawn(
        &self,
        apps: impl Iterator<Item = Value>,
        info: &[Info],
    ) -> Forwarded<Arc<str>> {
        let build_upcall = || Upcall::Spawn(apps.collect(), info.into());
        self.forward(UpcallKind::Spawn, info, build_upcall, |response| match response {
            ServiceResponse::Namespace(name) => Some(name.into()),
            _ => None,
        })
    }

    /// Each query is a list of keys with its qualifiers.
    pub(super) fn forward_query<'a>(
        &self,
        queries: impl Iterator<Item = (&'a Vec<String>, &'a Vec<Info>)> + Clone,
    ) -> Forwarded<Vec<Info>> {
        let has_only = |known: &[&str]| {
            queries.clone().flat_map(|(keys, _)| keys).all(|key| known.contains(&&**key))
        };
        let (kind, wrap): (_, fn(_) -> _) = if has_only(LIBRARY_KEYS) {
            return None;
        } else if has_only(SERVER_KEYS) {
            (UpcallKind::QueryServer, Upcall::QueryServer)
        } else {
            (UpcallKind::Query, Upcall::Query)
        };
        let copies = queries.map(|(keys, qualifiers)| (keys.clone(), qualifiers.clone()));
        self.forward(
            kind,
            &[],
            || wrap(copies.collect()),
            |response| match response {
                ServiceResponse::Infos(results) => Some(results),
                _ => None,
            },
        )
    }

    /// The agent removes files itself, with the permissions of the job's user.
    pub(super) fn forward_job_control(&self, targets: &[Proc], info: &[Info]) -> Forwarded<()> {
        let cleanup_keys = [keys::REGISTER_CLEANUP, keys::REGISTER_CLEANUP_DIR];
        if cleanup_keys.iter().any(|key| Info::find(info, key).is_some()) {
            return None;
        }
        let build_upcall = || Upcall::JobControl(targets.into(), info.into());
        self.forward(UpcallKind::JobControl, info, build_upcall, |_| Some(()))
    }

    /// Passes on an event whose range reaches beyond the processes that the agents serve.
    pub(crate) fn forward_event(&self, code: Status, range: Range, info: &[Info]) -> Forwarded<()> {
        let kind = match range {
            Range::ResourceManager => UpcallKind::NotifyHost,
            Range::Undefined | Range::Session | Range::Global => UpcallKind::Notify,
            _ => return None,
        };
        self.forward(kind, &[], || Upcall::Notify(code, range, info.into()), |_| Some(()))
    }
}
