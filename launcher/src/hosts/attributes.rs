//! Parses the `KEY=VALUE` words that follow a host's name.

use std::num::NonZeroU16;

use super::HostListError;

/// The attributes of one entry of a host list.
#[derive(Default)]
pub struct Attributes<'a> {
    pub slots: Option<u32>,
    pub max_slots: Option<u32>,
    pub port: Option<NonZeroU16>,
    pub user: Option<&'a str>,
    /// The name or address of the network interface through which the host is reached.
    pub interface_name: Option<&'a str>,
}

impl<'a> Attributes<'a> {
    /// Parses the `count` of `host:count`, and the `words` that follow it.
    pub fn parse(
        count: Option<&str>,
        words: impl Iterator<Item = &'a str>,
    ) -> Result<Self, HostListError> {
        let mut attributes = Self { slots: count.map(parse_count).transpose()?, ..Self::default() };
        for word in words {
            let (key, value) = match word.split_once('=') {
                Some(pair) => pair,
                None if word.parse::<u32>().is_ok() => ("slots", word),
                None => return Err(HostListError::UnexpectedWord(word.into())),
            };
            let is_duplicate = match key.to_ascii_lowercase().replace('-', "_").as_str() {
                "slots" | "cpu" | "count" | "np" => {
                    attributes.slots.replace(parse_count(value)?).is_some()
                }
                "max_slots" | "slots_max" | "max_cpu" | "cpu_max" | "max_count" | "count_max" => {
                    attributes.max_slots.replace(parse_count(value)?).is_some()
                }
                "port" => {
                    let port = value.parse().map_err(|_| HostListError::InvalidPort(value.into()));
                    attributes.port.replace(port?).is_some()
                }
                "user" | "username" | "user_name" => attributes.user.replace(value).is_some(),
                "ifhn" => attributes.interface_name.replace(value).is_some(),
                _ => return Err(HostListError::UnknownAttribute(key.into())),
            };
            if is_duplicate {
                return Err(HostListError::DuplicateAttribute(word.into()));
            }
        }
        attributes.slots = attributes.slots.or(attributes.max_slots);
        match (attributes.slots, attributes.max_slots) {
            (Some(slots), Some(max_slots)) if slots > max_slots => {
                Err(HostListError::SlotsExceedMaximum(slots, max_slots))
            }
            _ => Ok(attributes),
        }
    }
}

fn parse_count(text: &str) -> Result<u32, HostListError> {
    text.parse::<u16>().map(u32::from).map_err(|_| HostListError::InvalidSlotCount(text.into()))
}
