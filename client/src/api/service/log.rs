//! `PMIx_Log`.

use std::io::{self, Write};

use wireup_protocol::service::{HostRequest, ServiceRequest};
use wireup_types::{BString, Info, Status, Value, keys};

use super::request::request_service_result;
use crate::{api::client::Client, directives::Directives, error::Result, pending::Pending};

const CHANNELS: &[&str] = &[keys::LOG_STDOUT, keys::LOG_STDERR];
const DIRECTIVES: &[&str] = &[keys::LOG_ONCE, keys::LOG_AGG, keys::LOG_KEY, keys::LOG_VAL];

impl Client {
    /// Writes the `LOG_STDOUT` and `LOG_STDERR` entries of `data` to the job's output (`PMIx_Log`).
    ///
    /// With `LOG_AGG`, the launcher prints one error message for each pair of `LOG_KEY` and
    /// `LOG_VAL`, however many ranks log it.
    pub fn log(&self, data: &[Info], info: &[Info]) -> Result<Pending<()>> {
        Directives::new(data, CHANNELS)?;
        let directives = Directives::new(info, DIRECTIVES)?;
        let max_messages = if directives.is_set(keys::LOG_ONCE)? { 1 } else { data.len() };
        let mut messages = Vec::new();
        for entry in data.iter().filter(|entry| CHANNELS.contains(&&*entry.key)).take(max_messages)
        {
            let text = entry.value.as_bytes().ok_or(Status::ERR_BAD_PARAM)?;
            let text = BString::from([text.strip_suffix(b"\n").unwrap_or(text), b"\n"].concat());
            messages.push((entry.key == keys::LOG_STDERR, text));
        }

        let get_string = |key| directives.get_with(key, Value::as_str);
        match (&messages[..], get_string(keys::LOG_KEY)?.zip(get_string(keys::LOG_VAL)?)) {
            ([], _) if data.is_empty() => Err(Status::ERR_BAD_PARAM),
            ([], _) => Err(Status::ERR_NOT_SUPPORTED),
            ([(true, text)], Some((key, value))) if directives.is_set(keys::LOG_AGG)? => {
                let (topic, text) = (format!("{key}\0{value}"), text.clone());
                let request = HostRequest::LogOnce { topic, text: text.clone() };
                request_service_result(
                    &self.runtime,
                    ServiceRequest::Host(request),
                    None,
                    move |_, result| result.map(drop).or_else(|_| write_message(true, &text)),
                )
            }
            _ => {
                let written = messages
                    .iter()
                    .try_for_each(|(to_stderr, text)| write_message(*to_stderr, text));
                Ok(Pending::ready(&self.runtime, written))
            }
        }
    }
}

/// Every host forwards a process's standard streams to the job's output.
fn write_message(to_stderr: bool, text: &[u8]) -> Result<()> {
    let written = match to_stderr {
        true => io::stderr().write_all(text),
        false => io::stdout().write_all(text),
    };
    written.map_err(|_| Status::ERR_IOF_FAILURE)
}
