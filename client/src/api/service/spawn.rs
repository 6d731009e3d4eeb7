//! `PMIx_Spawn`.

use std::{
    env,
    ffi::OsStr,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path,
    sync::Arc,
};

use wireup_protocol::{
    service::{HostRequest, ServiceRequest, ServiceResponse},
    spawn::{DaemonCount, DebuggerDaemons, SPAWN_DIRECTIVES, SpawnApp, SpawnRequest, StopPoint},
};
use wireup_sys::rank_environment::{DEFAULTS_VARIABLE, is_default};
use wireup_types::{BString, DataType, Info, Proc, Rank, Status, Value, alloc_check, keys};

use super::request::request_service;
use crate::{api::client::Client, directives::Directives, error::Result, pending::Pending};

/// One program of a [spawn](Client::spawn): a `pmix_app_t`.
#[derive(Clone, Debug, Default)]
pub struct App {
    /// The executable. If it is empty, `argv[0]` is used.
    pub command: BString,
    /// The arguments, starting with the program's name.
    pub argv: Vec<BString>,
    /// Environment variables as `NAME=VALUE`, in addition to those that the job was started with.
    pub environment: Vec<BString>,
    /// The working directory. The default is the caller's.
    pub directory: Option<BString>,
    /// The number of ranks that run the program. It may be zero if the job's directives determine it.
    pub ranks: u32,
    /// Directives that take precedence over the job's.
    pub info: Vec<Info>,
}

impl Client {
    /// Starts `apps` as a new namespace, and returns its name (`PMIx_Spawn`). If an executable or
    /// working directory is missing on any host, no rank starts.
    pub fn spawn(&self, info: &[Info], apps: &[App]) -> Result<Pending<Arc<str>>> {
        if apps.is_empty() {
            return Err(Status::ERR_BAD_PARAM);
        }
        if let Some(forwarded) = self.forward_spawn(apps.iter().map(App::to_record), info) {
            return forwarded;
        }
        let spawn = build_spawn_request(self.me(), info, apps)?;
        request_service(
            &self.runtime,
            ServiceRequest::Host(HostRequest::Spawn(spawn)),
            Directives::unchecked(info).get_timeout()?,
            |_, response| match response {
                ServiceResponse::Namespace(name) => Some(name.into()),
                _ => None,
            },
        )
    }
}

pub(super) fn build_spawn_request(
    caller: &Proc,
    info: &[Info],
    apps: &[App],
) -> Result<Box<SpawnRequest>> {
    if apps.is_empty() {
        return Err(Status::ERR_BAD_PARAM);
    }
    let directives = Directives::new(info, SPAWN_DIRECTIVES)?;
    let parent = directives.get_with(keys::PARENT_ID, |value| value.procs().next())?;
    let all_info = Vec::from_iter(info.iter().chain(apps.iter().flat_map(|app| &app.info)));
    let input_rank = directives.get_with(keys::FWD_STDIN, |value| match value {
        Value::Rank(rank) => Some(Some(*rank)),
        _ => value.as_flag().map(|is_set| is_set.then_some(Rank(0))),
    })?;
    let mut request = Box::new(SpawnRequest {
        parent: parent.unwrap_or(caller).clone(),
        notify: directives.is_set(keys::NOTIFY_COMPLETION)?,
        map_by: None,
        bind_to: None,
        input_rank: input_rank.flatten(),
        apps: apps.iter().map(|app| app.to_spawn_app(info)).collect::<Result<_>>()?,
    });
    let is_cospawn = request.is_cospawn();
    if !is_cospawn && directives.is_set(keys::COSPAWN_APP)? {
        return Err(Status::ERR_BAD_PARAM);
    }
    let mut policy_info = Vec::from_iter(info);
    for (app, spawn_app) in apps.iter().zip(&mut request.apps) {
        if is_cospawn && spawn_app.daemons.is_some() {
            apply_cospawn_rules(Directives::unchecked(&app.info), spawn_app)?;
        } else {
            policy_info.extend(&app.info);
        }
    }
    request.map_by = find_policy(keys::MAPBY, &policy_info)?;
    request.bind_to = find_policy(keys::BINDTO, &policy_info)?;
    let is_daemon_count = |info: &&Info| {
        [keys::DEBUG_DAEMONS_PER_NODE, keys::DEBUG_DAEMONS_PER_PROC].contains(&&*info.key)
    };
    if all_info.iter().any(is_daemon_count) && request.apps.iter().all(|app| app.daemons.is_none())
    {
        return Err(Status::ERR_BAD_PARAM);
    }
    check_daemons(&request)?;
    check_rank_counts(&request)?;
    if request.find_separate_daemons().is_some() {
        // The ranks that a daemon debugs may occupy every core.
        request.bind_to.get_or_insert_with(|| "none".into());
    }
    Ok(request)
}

/// Cospawned daemons are unbound and follow the application's placement. The job's stop and hosts
/// apply to the application, so the daemons use only their `own_directives`.
fn apply_cospawn_rules(own_directives: Directives<'_>, app: &mut SpawnApp) -> Result<()> {
    let has_own = |key| own_directives.get_value(key).is_some();
    let binding = own_directives.get_with(keys::BINDTO, Value::as_str)?;
    if has_own(keys::MAPBY) || binding.is_some_and(|policy| !policy.eq_ignore_ascii_case("none")) {
        return Err(Status::ERR_NOT_SUPPORTED);
    }
    app.hosts.take_if(|_| !has_own(keys::HOST));
    app.host_file.take_if(|_| !has_own(keys::HOSTFILE));
    app.stop_point = parse_stop_point(own_directives)?;
    Ok(())
}

/// A namespace of daemons has one target, and cospawned daemons debug their own namespace. Daemons
/// that are counted by their target run on all of its hosts.
fn check_daemons(request: &SpawnRequest) -> Result<()> {
    let mut all_daemons = request.apps.iter().filter_map(|app| app.daemons.as_ref());
    let is_supported = match request.find_separate_daemons() {
        Some(DebuggerDaemons { target: None, count: Some(_) }) => {
            return Err(Status::ERR_BAD_PARAM);
        }
        Some(first) => all_daemons.all(|daemons| daemons == first),
        None => all_daemons.all(|daemons| daemons.target.is_none()),
    };
    let has_count_and_hosts = |app: &SpawnApp| {
        app.daemons.as_ref().is_some_and(|daemons| daemons.count.is_some())
            && (app.hosts.is_some() || app.host_file.is_some())
    };
    (is_supported && !request.apps.iter().any(has_count_and_hosts)).ok_or(Status::ERR_NOT_SUPPORTED)
}

/// An application without a rank count needs a directive from which the count follows.
fn check_rank_counts(request: &SpawnRequest) -> Result<()> {
    let is_cospawn = request.is_cospawn();
    let has_count = |app: &SpawnApp| match &app.daemons {
        _ if app.rank_count > 0 => true,
        Some(daemons) if is_cospawn || daemons.count.is_some() => daemons.count.is_some(),
        _ => request.map_by.is_some(),
    };
    request.apps.iter().all(has_count).ok_or(Status::ERR_BAD_PARAM)
}

fn parse_debugger_daemons(
    directives: Directives<'_>,
    is_cospawn_app: bool,
) -> Result<Option<DebuggerDaemons>> {
    let target = directives.get_with(keys::DEBUG_TARGET, |value| match value.as_str() {
        Some(namespace) => Some(Proc::new(namespace, Rank::WILDCARD)),
        None => value.procs().next().cloned(),
    })?;
    let count = match (
        directives.get_integer(keys::DEBUG_DAEMONS_PER_NODE)?,
        directives.get_integer(keys::DEBUG_DAEMONS_PER_PROC)?,
    ) {
        (None, None) => None,
        (Some(count @ 1..), None) => Some(DaemonCount::PerNode(count)),
        (None, Some(count @ 1..)) => Some(DaemonCount::PerRank(count)),
        _ => return Err(Status::ERR_BAD_PARAM),
    };
    let are_daemons =
        directives.is_set(keys::DEBUGGER_DAEMONS)? || is_cospawn_app || target.is_some();
    Ok(are_daemons.then_some(DebuggerDaemons { target, count }))
}

/// A stop applies to all ranks of an application, and a launcher cannot stop a rank at its `exec`.
fn parse_stop_point(directives: Directives<'_>) -> Result<Option<StopPoint>> {
    let is_requested = |key| match directives.get_value(key) {
        Some(Value::Rank(Rank::WILDCARD)) => Ok(true),
        Some(Value::Rank(_) | Value::Array(..)) => Err(Status::ERR_NOT_SUPPORTED),
        _ => directives.is_set(key),
    };
    match StopPoint::ALL.map(|point| is_requested(point.key())) {
        _ if is_requested(keys::DEBUG_STOP_ON_EXEC)? => Err(Status::ERR_NOT_SUPPORTED),
        [Err(status), _] | [_, Err(status)] => Err(status),
        [Ok(true), Ok(true)] => Err(Status::ERR_BAD_PARAM),
        [Ok(true), _] => Ok(Some(StopPoint::Init)),
        [_, Ok(is_set)] => Ok(is_set.then_some(StopPoint::Application)),
    }
}

impl App {
    /// Builds a `pmix_app_t`, whose working directory is absolute.
    pub(super) fn to_record(&self) -> Value {
        let directory = self.directory.as_ref().filter(|path| !path.is_empty());
        let directory = path::absolute(OsStr::from_bytes(directory.map_or(b".", |path| path)));
        let fields = vec![
            Value::String(self.command.clone()),
            super::upcall::build_string_array(&self.argv),
            super::upcall::build_string_array(&self.environment),
            directory.map_or(Value::Null(DataType::STRING), |path| {
                Value::String(path.into_os_string().into_vec().into())
            }),
            Value::Int(self.ranks.try_into().unwrap_or(i32::MAX)),
            self.info.clone().into(),
        ];
        Value::Record(DataType::APP, fields)
    }

    fn to_spawn_app(&self, job_info: &[Info]) -> Result<SpawnApp> {
        // Each program gets a copy of the job's environment variables.
        job_info.iter().try_for_each(|info| {
            alloc_check::check_cumulative(
                2 * info.value.stored_len().map_err(wireup_sys::report_value_limit)? + 128,
            )
        })?;
        let info = [&self.info, job_info].concat();
        let directives = Directives::new(&info, SPAWN_DIRECTIVES)?;
        let get_string = |key| directives.get_with(key, |value| value.as_str().map(str::to_owned));

        let name =
            [&self.command].into_iter().chain(self.argv.first()).find(|name| !name.is_empty());
        let name = name.ok_or(Status::ERR_JOB_NO_EXE_SPECIFIED)?;
        let directory = directives.get_with(keys::WDIR, Value::as_bytes)?;
        let directory = directory.or(self.directory.as_ref().map(|path| path.as_slice()));
        let directory =
            OsStr::from_bytes(directory.filter(|path| !path.is_empty()).unwrap_or(b"."));
        let directory = path::absolute(directory).map_err(|_| Status::ERR_JOB_WDIR_NOT_FOUND)?;
        let host_file = directives.get_with(keys::HOSTFILE, Value::as_bytes)?;
        let host_file = host_file.map(|path| path::absolute(OsStr::from_bytes(path))).transpose();
        let host_file = host_file.map_err(|_| Status::ERR_BAD_PARAM)?;

        // If a variable is repeated, its last value is used.
        let settings = info.iter().rev().filter(|info| info.key == keys::SET_ENVAR);
        // Open MPI passes on its own variables, but wireup's defaults are valid only on this host.
        let defaults = env::var_os(DEFAULTS_VARIABLE).unwrap_or_default();
        let assignments = self
            .environment
            .iter()
            .filter(|assignment| !is_default(assignment, defaults.as_bytes()))
            .filter_map(|assignment| {
                let (name, value) =
                    assignment.split_at(assignment.iter().position(|&c| c == b'=')?);
                Some(Some((name.into(), value[1..].into())))
            });
        let environment = assignments.chain(settings.map(|info| parse_envar(&info.value)));
        let is_cospawn_app = Directives::unchecked(&self.info).is_set(keys::COSPAWN_APP)?;
        Ok(SpawnApp {
            argv: [name].into_iter().chain(self.argv.iter().skip(1)).cloned().collect(),
            environment: environment.collect::<Option<_>>().ok_or(Status::ERR_BAD_PARAM)?,
            directory: directory.into_os_string().into_vec().into(),
            rank_count: self.ranks,
            search_path: directives.get_with(keys::PREFIX, Value::as_bytes)?.map(Into::into),
            hosts: get_string(keys::HOST)?,
            host_file: host_file.map(|path| path.into_os_string().into_vec().into()),
            process_set: get_string(keys::PSET_NAME)?,
            stop_point: parse_stop_point(directives)?,
            daemons: parse_debugger_daemons(directives, is_cospawn_app)?,
        })
    }
}

/// Returns the value of `key`, which applies to the whole namespace, so all of its values in `infos`
/// must be equal.
fn find_policy(key: &str, infos: &[&Info]) -> Result<Option<String>> {
    let mut values = infos.iter().filter(|info| info.key == key).map(|info| info.value.as_str());
    let Some(first) = values.next() else { return Ok(None) };
    let policy = first.ok_or(Status::ERR_BAD_PARAM)?;
    values.all(|value| value == first).then(|| Some(policy.into())).ok_or(Status::ERR_NOT_SUPPORTED)
}

/// Reads a `pmix_envar_t`.
fn parse_envar(value: &Value) -> Option<(BString, BString)> {
    let Value::Record(DataType::ENVAR, fields) = value else { return None };
    Some((fields.first()?.as_bytes()?.into(), fields.get(1)?.as_bytes()?.into()))
}
