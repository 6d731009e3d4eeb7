//! Makes the arguments of a rank or a tool safe to pass to the resource manager.
//!
//! The resource manager decides what a caller may do, so the library states who the caller is, and
//! lets no argument claim otherwise.

use wireup_protocol::upcall::Upcall;
use wireup_types::{DataType, Info, Proc, Status, Value, keys};

use super::{RELAYED_EVENT_KEY, Result, User};

/// The keys that only the library may set.
const IDENTITY_KEYS: &[&str] =
    &[keys::USERID, keys::GRPID, keys::PARENT_ID, keys::SPAWNED, RELAYED_EVENT_KEY];

/// Replaces what `upcall` says about its caller with the truth.
pub(super) fn sanitize_upcall(upcall: &mut Upcall, caller: &Proc, (uid, gid): User) -> Result {
    let mut identity = vec![Info::new(keys::USERID, uid), Info::new(keys::GRPID, gid)];
    let info = match upcall {
        Upcall::Finalize
        | Upcall::PushInput(..)
        | Upcall::DescribeNamespace(_)
        | Upcall::Gather(_) => return Ok(()),
        Upcall::Query(queries) | Upcall::QueryServer(queries) => {
            return queries.iter_mut().try_for_each(|(_, info)| replace_identity(info, &identity));
        }
        Upcall::Spawn(apps, info) => {
            apps.iter().try_for_each(check_value)?;
            identity.extend([
                Info::new(keys::PARENT_ID, caller.clone()),
                Info::new(keys::SPAWNED, true),
            ]);
            info
        }
        Upcall::Notify(.., info) => {
            identity = vec![Info::new(RELAYED_EVENT_KEY, true)];
            info
        }
        Upcall::Publish(info)
        | Upcall::RegisterEvents(_, info)
        | Upcall::Lookup(_, info)
        | Upcall::Unpublish(_, info)
        | Upcall::JobControl(_, info) => info,
    };
    replace_identity(info, &identity)
}

fn replace_identity(info: &mut Vec<Info>, identity: &[Info]) -> Result {
    info.retain(|info| !IDENTITY_KEYS.contains(&&*info.key));
    info.iter().try_for_each(|info| check_value(&info.value))?;
    info.extend_from_slice(identity);
    Ok(())
}

/// Refuses a pointer, which the resource manager could follow, a value that hwloc would parse in the
/// resource manager's process, and a nested claim about the caller.
fn check_value(value: &Value) -> Result {
    const REFUSED_TYPES: [DataType; 3] = [DataType::POINTER, DataType::TOPO, DataType::PROC_CPUSET];
    match value {
        _ if REFUSED_TYPES.contains(&value.data_type()) => Err(Status::ERR_NOT_SUPPORTED),
        Value::Array(element_type, _) if REFUSED_TYPES.contains(element_type) => {
            Err(Status::ERR_NOT_SUPPORTED)
        }
        Value::Info(info) if IDENTITY_KEYS.contains(&&*info.key) => Err(Status::ERR_NO_PERMISSIONS),
        Value::Info(info) => check_value(&info.value),
        Value::Array(_, values) | Value::Record(_, values) => {
            values.iter().try_for_each(check_value)
        }
        _ => Ok(()),
    }
}
