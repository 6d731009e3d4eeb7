//! `PMIx_Publish`, `PMIx_Lookup` and `PMIx_Unpublish`: values that are found by key alone.

use wireup_protocol::service::{
    DirectoryRequest, Persistence, Published, ServiceRequest, ServiceResponse,
};
use wireup_types::{Info, Range, Status, keys, limits};

use super::request::request_service;
use crate::{
    api::client::Client, directives::Directives, error::Result, pending::Pending,
    protocol::local_store::validate_key,
};

const PUBLISH_DIRECTIVES: &[&str] = &[keys::RANGE, keys::PERSISTENCE, keys::TIMEOUT];
/// These are accepted and ignored, because all processes of a job have the same user.
const ACCESS_DIRECTIVES: &[&str] = &[
    keys::USERID,
    keys::GRPID,
    keys::ACCESS_PERMISSIONS,
    keys::ACCESS_USERIDS,
    keys::ACCESS_GRPIDS,
];

impl Client {
    /// Publishes each entry of `info` that is not a directive (`PMIx_Publish`). If a key is already
    /// published within the `RANGE`, nothing is published and the result is `ERR_DUPLICATE_KEY`.
    pub fn publish(&self, info: &[Info]) -> Result<Pending<()>> {
        let get_size = |info: &Info| {
            validate_key(&info.key)
                .and_then(|()| info.value.stored_len().map_err(wireup_sys::report_value_limit))
        };
        if info.iter().map(get_size).sum::<Result<usize>>()? > limits::VALUE_BYTES {
            return Err(wireup_sys::report_value_limit(wireup_types::ValueLimitError::TooLarge));
        }
        if let Some(forwarded) = self.forward_publish(info) {
            return forwarded;
        }
        let (directives, data): (Vec<_>, Vec<_>) = (info.iter().cloned()).partition(|info| {
            PUBLISH_DIRECTIVES.contains(&&*info.key) || ACCESS_DIRECTIVES.contains(&&*info.key)
        });
        let directives = Directives::new(&directives, PUBLISH_DIRECTIVES)?;
        let persistence = match directives.get_integer::<u8>(keys::PERSISTENCE)? {
            Some(0 | 4) => Persistence::Session,
            Some(1) => Persistence::FirstRead,
            Some(2) => Persistence::Process,
            Some(3) | None => Persistence::Namespace,
            Some(_) => return Err(Status::ERR_BAD_PARAM),
        };
        if data.is_empty() {
            return Err(Status::ERR_BAD_PARAM);
        }
        let data = data.into_iter().map(|info| (info.key.into(), info.value)).collect();
        let request = DirectoryRequest::Publish(get_range(directives)?, persistence, data);
        request_service(
            &self.runtime,
            ServiceRequest::Directory(request),
            directives.get_timeout()?,
            |_, _| Some(()),
        )
    }

    /// Returns the values that are published under `names`, or `ERR_NOT_FOUND` if there are none
    /// (`PMIx_Lookup`).
    ///
    /// With `WAIT`, it waits for all of them, or for the number that `WAIT` gives. Their publisher
    /// is unknown, so a failure that no call has reported to the caller ends a wait without
    /// `TIMEOUT` after the node timeout.
    pub fn lookup(
        &self,
        names: &[impl AsRef<str>],
        info: &[Info],
    ) -> Result<Pending<Vec<Published>>> {
        if let Some(forwarded) = self.forward_lookup(names, info) {
            return forwarded;
        }
        let directives = Directives::new(info, &[keys::RANGE, keys::WAIT, keys::TIMEOUT])?;
        let name_count = names.len();
        let wait_for = directives.get_with(keys::WAIT, |wait| match wait.as_integer() {
            Some(0) => Some(name_count),
            Some(count) => Some(name_count.min(count.try_into().ok()?)),
            None => Some(if wait.as_flag()? { name_count } else { 0 }),
        })?;
        if name_count == 0 {
            return Err(Status::ERR_BAD_PARAM);
        }
        let timeout = directives.get_timeout()?;
        let _call = self.runtime.starting_calls.add_call(timeout);
        let request = DirectoryRequest::Lookup {
            range: get_range(directives)?,
            keys: copy_validated_keys(names)?,
            wait_for: wait_for.unwrap_or(0),
            timeout,
        };
        request_service(&self.runtime, ServiceRequest::Directory(request), None, |_, response| {
            match response {
                ServiceResponse::Found(found) => Some(found),
                _ => None,
            }
        })
    }

    /// Removes what this process has published under `names`, or under any name if `names` is empty
    /// (`PMIx_Unpublish`).
    pub fn unpublish(&self, names: &[impl AsRef<str>], info: &[Info]) -> Result<Pending<()>> {
        if let Some(forwarded) = self.forward_unpublish(names, info) {
            return forwarded;
        }
        let directives = Directives::new(info, &[keys::RANGE, keys::TIMEOUT])?;
        let request =
            DirectoryRequest::Unpublish(get_range(directives)?, copy_validated_keys(names)?);
        request_service(
            &self.runtime,
            ServiceRequest::Directory(request),
            directives.get_timeout()?,
            |_, _| Some(()),
        )
    }
}

fn copy_validated_keys(names: &[impl AsRef<str>]) -> Result<Vec<String>> {
    names.iter().map(AsRef::as_ref).map(|name| validate_key(name).map(|()| name.into())).collect()
}

fn get_range(directives: Directives<'_>) -> Result<Range> {
    match directives.get_range()? {
        None | Some(Range::Undefined) => Ok(Range::Session),
        Some(Range::Custom | Range::ResourceManager) => Err(Status::ERR_NOT_SUPPORTED),
        Some(range) => Ok(range),
    }
}
