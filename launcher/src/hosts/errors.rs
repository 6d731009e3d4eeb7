//! The errors of host lists.

use std::{io, path::PathBuf};

use super::{MAX_FILE_BYTES, MAX_HOSTS, MAX_NAME_BYTES};

/// A host list, host file or allocation is invalid.
#[derive(Debug, thiserror::Error)]
pub enum HostListError {
    /// An error in the host file at this path.
    #[error("host file {}: {}", .0.display(), .1)]
    InFile(PathBuf, Box<Self>),
    /// An error on this line, counted from 1.
    #[error("line {0}: {1}")]
    OnLine(usize, Box<Self>),
    /// An error in the allocation that this environment variable describes.
    #[error("the allocation in {0}: {1}")]
    InAllocation(&'static str, Box<Self>),
    /// The file cannot be read.
    #[error(transparent)]
    Read(io::Error),
    /// The path names a directory, a pipe or a device.
    #[error("it is not a regular file")]
    NotRegularFile,
    /// The file is too large.
    #[error("it is longer than the limit of {MAX_FILE_BYTES} bytes")]
    FileTooLarge,
    /// No host has a slot.
    #[error("it names no host")]
    Empty,
    /// The list has too many entries.
    #[error("there are more than the limit of {MAX_HOSTS} hosts")]
    TooManyHosts,
    /// This name is neither a host name nor an IP address.
    #[error("{0:?} is not a host name")]
    InvalidName(String),
    /// This slot count does not parse.
    #[error("{0:?} is not a number of slots from 0 to {max}", max = u16::MAX)]
    InvalidSlotCount(String),
    /// This word follows a host, and is not an attribute.
    #[error("expected slots=N or a comma before {0:?}")]
    UnexpectedWord(String),
    /// This attribute is unknown.
    #[error("{0:?} is unknown; the keys are slots, max_slots, np, port, user and ifhn")]
    UnknownAttribute(String),
    /// This word repeats an attribute.
    #[error("{0:?} repeats an attribute of its host")]
    DuplicateAttribute(String),
    /// This port does not parse.
    #[error("{0:?} is not a port from 1 to {max}", max = u16::MAX)]
    InvalidPort(String),
    /// This slot count exceeds this `max_slots`.
    #[error("slots={0} exceeds max_slots={1}")]
    SlotsExceedMaximum(u32, u32),
    /// A scheduler lists this host without a slot count.
    #[error("{0:?} has no slot count")]
    MissingSlotCount(String),
    /// This selected host is not available.
    #[error("--host names {0}, which the host file does not list")]
    NotInHostFile(String),
    /// Excluding this machine leaves no host.
    #[error("--nolocal leaves no host; list another machine")]
    NoRemoteHost,
    /// This pattern has an unmatched bracket.
    #[error("{0:?} has a [ with no ]")]
    UnclosedBracket(String),
    /// This pattern contains this invalid range.
    #[error("{0:?} has {1:?} where a number or an ascending range is expected")]
    InvalidRange(String, String),
    /// This pattern expands to too many names.
    #[error("{0:?} names more than the limit of {MAX_HOSTS} hosts")]
    PatternTooLarge(String),
    /// This pattern expands to a name that is too long.
    #[error("{0:?} gives a name longer than the limit of {MAX_NAME_BYTES} bytes")]
    NameTooLong(String),
    /// These Slurm task counts do not match this number of nodes.
    #[error("{0:?} does not give a count for each of its {1} nodes")]
    InvalidSlurmCounts(String, usize),
}
