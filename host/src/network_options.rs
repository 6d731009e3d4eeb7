//! The network settings of a job. The flags of `wireup run` and the `WIREUP_*` variables of a
//! resource manager share this definition and these parsers.

use std::{env, ffi::OsString, ops::RangeInclusive, time::Duration};

use wireup_protocol::heartbeat::DEFAULT_NODE_TIMEOUT;
use wireup_types::{LinkSettings, PathSettings, Secret, Transport};

/// The name of each transport.
pub const TRANSPORT_NAMES: [(&str, Transport); 3] =
    [("auto", Transport::Auto), ("verbs", Transport::Verbs), ("tcp", Transport::Tcp)];

/// The user's or administrator's network settings.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NetworkOptions {
    /// The transport between nodes.
    pub transport: Transport,
    /// The network interfaces for TCP; all if empty.
    pub interfaces: Vec<String>,
    /// The TCP ports to listen on.
    pub ports: Option<RangeInclusive<u16>>,
    /// The verbs devices; all if empty.
    pub devices: Vec<String>,
    /// The port of the verbs device.
    pub device_port: Option<u8>,
    /// The index in that port's GID table.
    pub gid_index: Option<u8>,
    /// The parameters of each queue pair's path.
    pub path: PathSettings,
    /// How long a node may be unreachable.
    pub node_timeout: Option<Duration>,
}

/// A value does not parse. The field describes the valid values.
#[derive(Debug, thiserror::Error)]
#[error("expected {0}")]
pub struct InvalidValue(&'static str);

/// An environment variable does not parse.
#[derive(Debug, thiserror::Error)]
#[error("{name} is {value:?}, and must be {expected}")]
pub struct InvalidVariable {
    name: &'static str,
    value: OsString,
    expected: &'static str,
}

impl NetworkOptions {
    /// Reads the `WIREUP_*` variables. An empty variable counts as unset.
    pub fn read_environment() -> Result<Self, InvalidVariable> {
        let parse_names = |text: &str| Ok(text.split(',').map(str::to_owned).collect());
        Ok(Self {
            transport: read_variable("WIREUP_TRANSPORT", parse_transport)?.unwrap_or_default(),
            interfaces: read_variable("WIREUP_INTERFACES", parse_names)?.unwrap_or_default(),
            ports: read_variable("WIREUP_PORTS", parse_port_range)?,
            devices: read_variable("WIREUP_DEVICE", parse_names)?.unwrap_or_default(),
            device_port: read_variable("WIREUP_DEVICE_PORT", parse_device_port)?,
            gid_index: read_variable("WIREUP_GID_INDEX", parse_byte)?,
            path: PathSettings {
                service_level: read_variable("WIREUP_SERVICE_LEVEL", parse_service_level)?,
                traffic_class: read_variable("WIREUP_TRAFFIC_CLASS", parse_byte)?,
                retry_time: read_variable("WIREUP_RETRY_TIME", parse_timeout)?,
            },
            node_timeout: read_variable("WIREUP_NODE_TIMEOUT", parse_timeout)?,
        })
    }

    /// Returns the link settings of a job. `loopback_only` is for a job on one machine.
    pub fn into_link_settings(self, secret: Secret, loopback_only: bool) -> LinkSettings {
        let Self {
            transport,
            interfaces,
            ports,
            devices,
            device_port,
            gid_index,
            path,
            node_timeout,
        } = self;
        let defaults = LinkSettings::loopback(secret);
        LinkSettings {
            transport,
            loopback_only,
            interfaces,
            ports,
            devices,
            path,
            device_port,
            gid_index,
            link_timeout: node_timeout.unwrap_or(DEFAULT_NODE_TIMEOUT),
            ..defaults
        }
    }
}

fn read_variable<T>(
    name: &'static str,
    parse: impl FnOnce(&str) -> Result<T, InvalidValue>,
) -> Result<Option<T>, InvalidVariable> {
    let Some(value) = env::var_os(name).filter(|value| !value.is_empty()) else { return Ok(None) };
    let result = value.to_str().ok_or(InvalidValue("valid UTF-8")).and_then(parse);
    result.map(Some).map_err(|InvalidValue(expected)| InvalidVariable { name, value, expected })
}

/// Parses one of [`TRANSPORT_NAMES`].
pub fn parse_transport(text: &str) -> Result<Transport, InvalidValue> {
    let entry = TRANSPORT_NAMES.iter().find(|(name, _)| *name == text);
    entry.map(|&(_, transport)| transport).ok_or(InvalidValue("auto, verbs or tcp"))
}

/// Parses `FIRST-LAST`, `FIRST:LAST` or a single port.
pub fn parse_port_range(text: &str) -> Result<RangeInclusive<u16>, InvalidValue> {
    let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
    match (first.parse(), last.parse()) {
        (Ok(first), Ok(last)) if 0 < first && first <= last => Ok(first..=last),
        _ => Err(InvalidValue("ports from 1 to 65535, the lower first, such as 50000-50100")),
    }
}

/// Parses the port number of a verbs device.
pub fn parse_device_port(text: &str) -> Result<u8, InvalidValue> {
    text.parse().ok().filter(|&port| port > 0).ok_or(InvalidValue("a number from 1 to 255"))
}

/// Parses an InfiniBand service level.
pub fn parse_service_level(text: &str) -> Result<u8, InvalidValue> {
    text.parse().ok().filter(|&level| level < 16).ok_or(InvalidValue("a number from 0 to 15"))
}

/// Parses an index in a GID table, or a traffic class.
pub fn parse_byte(text: &str) -> Result<u8, InvalidValue> {
    text.parse().map_err(|_| InvalidValue("a number from 0 to 255"))
}

/// Parses a non-negative number of seconds, which may have a fraction.
pub fn parse_seconds(text: &str) -> Result<Duration, InvalidValue> {
    let seconds = text.parse().ok().filter(|seconds| (0.0..=1e9).contains(seconds));
    seconds
        .map(Duration::from_secs_f64)
        .ok_or(InvalidValue("a number of seconds, such as 30 or 0.5"))
}

/// Like [`parse_seconds`], with a minimum of 0.01 seconds.
pub fn parse_timeout(text: &str) -> Result<Duration, InvalidValue> {
    const MIN_TIMEOUT: Duration = Duration::from_millis(10);
    let timeout = parse_seconds(text)?;
    if timeout < MIN_TIMEOUT { Err(InvalidValue("at least 0.01 seconds")) } else { Ok(timeout) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_port_range_accepts_only_ascending_nonzero_ports() {
        for (text, expected) in [("1-9", 1..=9), ("1:9", 1..=9), ("65535", 65535..=65535)] {
            assert_eq!(parse_port_range(text).unwrap(), expected);
        }
        for text in ["9-1", "0-9", "1-65536", "1-", ""] {
            assert!(parse_port_range(text).is_err(), "{text}");
        }
    }

    #[test]
    fn parse_timeout_accepts_only_finite_values_above_the_minimum() {
        assert_eq!(parse_timeout("0.5").unwrap(), Duration::from_millis(500));
        for text in ["0", "0.001", "-1", "nan", "inf", "soon"] {
            assert!(parse_timeout(text).is_err(), "{text}");
        }
    }
}
