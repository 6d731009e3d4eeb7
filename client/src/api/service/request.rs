//! Sends a service request to the agent.

use std::time::Duration;

use wireup_protocol::{
    client::{ClientRequest, Response},
    service::{ServiceRequest, ServiceResponse, ServiceResult},
};
use wireup_types::Status;

use crate::{error::Result, pending::Pending, runtime::Runtime};

/// Sends `request`. `convert` builds the call's result from a successful response, and returns `None`
/// for a response of the wrong kind. After `timeout` the call fails, but may still take effect.
pub fn request_service<T: Send + 'static>(
    runtime: &Runtime,
    request: ServiceRequest,
    timeout: Option<Duration>,
    convert: impl FnOnce(&Runtime, ServiceResponse) -> Option<T> + Send + 'static,
) -> Result<Pending<T>> {
    request_service_result(runtime, request, timeout, |runtime, result| {
        convert(runtime, result?).ok_or(Status::ERROR)
    })
}

/// Like [`request_service`], but `convert` also receives the service's errors.
pub fn request_service_result<T: Send + 'static>(
    runtime: &Runtime,
    request: ServiceRequest,
    timeout: Option<Duration>,
    convert: impl FnOnce(&Runtime, ServiceResult) -> Result<T> + Send + 'static,
) -> Result<Pending<T>> {
    let build = |id| ClientRequest::Service(id, Box::new(request));
    let (mut state, _call) = runtime.lock_for_call(timeout)?;
    let pending =
        Pending::from_request(runtime, &mut state, build, |runtime, response| match response {
            Response::Service(result) => convert(runtime, *result),
            _ => Err(Status::ERROR),
        })?;
    timeout.inspect(|&timeout| runtime.set_request_timeout(&mut state, timeout));
    Ok(pending)
}
