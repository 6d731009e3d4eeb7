//! Credentials, with which a process proves its identity to another process of the job.

use std::time::Duration;

use wireup_protocol::service::{ServiceRequest, ServiceResponse};
use wireup_types::{Info, Status, Value, keys};

use super::request::request_service;
use crate::{api::client::Client, directives::Directives, error::Result, pending::Pending};

impl Client {
    /// The only supported `CRED_TYPE`.
    pub const CREDENTIAL_TYPE: &str = "wireup";

    /// Returns a credential that identifies this process and its user (`PMIx_Get_credential`). Any
    /// process that has it can present it until the job ends.
    pub fn credential(&self, info: &[Info]) -> Result<Pending<Vec<u8>>> {
        let timeout = parse_directives(info)?;
        request_service(&self.runtime, ServiceRequest::GetCredential, timeout, |_, response| {
            match response {
                ServiceResponse::Credential(credential) => Some(credential),
                _ => None,
            }
        })
    }

    /// Returns the `USERID`, `GRPID` and `PROCID` to which `credential` was issued, or
    /// `ERR_INVALID_CRED` if no agent of this job issued it (`PMIx_Validate_credential`).
    pub fn validate(&self, credential: &[u8], info: &[Info]) -> Result<Pending<Vec<Info>>> {
        /// No valid credential is longer, so truncation cannot change the result.
        const MAX_CREDENTIAL_BYTES: usize = 64 << 10;

        let timeout = parse_directives(info)?;
        let credential = credential[..credential.len().min(MAX_CREDENTIAL_BYTES)].to_vec();
        request_service(
            &self.runtime,
            ServiceRequest::ValidateCredential(credential),
            timeout,
            |_, response| match response {
                ServiceResponse::CredentialOwner(owner) => Some(vec![
                    Info::new(keys::USERID, owner.uid),
                    Info::new(keys::GRPID, owner.gid),
                    Info::new(keys::PROCID, owner.proc),
                    Info::new(keys::CRED_TYPE, Self::CREDENTIAL_TYPE),
                ]),
                _ => None,
            },
        )
    }
}

/// Returns the call's timeout.
fn parse_directives(info: &[Info]) -> Result<Option<Duration>> {
    let directives = Directives::new(info, &[keys::CRED_TYPE, keys::TIMEOUT])?;
    let types = directives.get_with(keys::CRED_TYPE, Value::as_str)?;
    let is_supported =
        types.is_none_or(|list| list.split(',').any(|name| name == Client::CREDENTIAL_TYPE));
    if is_supported { directives.get_timeout() } else { Err(Status::ERR_NOT_SUPPORTED) }
}
