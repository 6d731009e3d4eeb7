//! The version check that opens every connection between two wireup processes.
//!
//! The version always precedes the first message, so a peer of another release is refused before
//! any of its messages is decoded.
//!
//! | Connection | Functions |
//! |---|---|
//! | A stream of [frames](crate::frame): host and agent, tool and host, the address exchange | [`send_version`], [`receive_version`] |
//! | One unframed message in each direction: client and agent | [`encode_versioned`], [`decode_versioned`] |
//! | A line of text through a remote shell: launcher and node daemon | [`format_release`], [`check_release`] |

use std::io::{self, Read, Write};

use serde::{Serialize, de::DeserializeOwned};

use crate::frame;

/// The version of every message and shared-memory layout. Both ends of a connection must have the
/// same.
pub const VERSION: u32 = 12;

/// The peer has another [`VERSION`] or release.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "version mismatch: the peer has wireup {remote} and this process has {local}; install one \
     release on both"
)]
pub struct VersionMismatch {
    local: String,
    remote: String,
}

/// The kind is [`io::ErrorKind::InvalidData`].
impl From<VersionMismatch> for io::Error {
    fn from(mismatch: VersionMismatch) -> Self {
        Self::new(io::ErrorKind::InvalidData, mismatch)
    }
}

/// Fails unless `remote_version` is [`VERSION`].
pub fn check_version(remote_version: u32) -> Result<(), VersionMismatch> {
    if remote_version == VERSION {
        return Ok(());
    }
    let describe = |version| format!("protocol {version}");
    Err(VersionMismatch { local: describe(VERSION), remote: describe(remote_version) })
}

/// Writes [`VERSION`] as one frame.
pub fn send_version(stream: &mut impl Write) -> io::Result<()> {
    frame::write(stream, &VERSION)
}

/// Reads the frame that the peer wrote with [`send_version`]. If the versions differ, the error
/// wraps a [`VersionMismatch`].
pub fn receive_version(stream: &mut impl Read) -> io::Result<()> {
    // Room for the length prefix and any `u32`, so that an unchecked peer cannot make this allocate.
    const MAX_FRAME_BYTES: u64 = 16;

    Ok(check_version(frame::read(&mut stream.take(MAX_FRAME_BYTES))?)?)
}

/// Encodes [`VERSION`] followed by `message`, without a length prefix.
pub fn encode_versioned(message: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    frame::encode_unframed(&(VERSION, message), &mut bytes);
    bytes
}

/// Decodes the output of [`encode_versioned`]. If the versions differ, the error wraps a
/// [`VersionMismatch`].
pub fn decode_versioned<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    check_version(frame::decode(bytes)?)?;
    frame::decode::<(u32, T)>(bytes).map(|(_, message)| message)
}

/// Returns the package version and [`VERSION`], such as `0.1.0 (protocol 5)`.
pub fn format_release() -> String {
    format!("{} (protocol {VERSION})", env!("CARGO_PKG_VERSION"))
}

/// Fails unless `remote_release` equals the result of [`format_release`].
pub fn check_release(remote_release: &str) -> Result<(), VersionMismatch> {
    let local = format_release();
    if remote_release == local {
        return Ok(());
    }
    Err(VersionMismatch { local, remote: remote_release.to_owned() })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_names_both_versions(error: io::Error) {
        assert_eq!(error.kind(), io::ErrorKind::InvalidData);
        let message = error.downcast::<VersionMismatch>().unwrap().to_string();
        assert!(message.contains("the peer has wireup protocol 999"), "{message}");
        assert!(message.contains(&format!("this process has protocol {VERSION}")), "{message}");
    }

    #[test]
    fn receive_version_accepts_only_the_local_version() {
        let mut stream = Vec::new();
        send_version(&mut stream).unwrap();
        frame::encode(&999_u32, &mut stream);
        let mut stream = &stream[..];
        receive_version(&mut stream).unwrap();
        assert_names_both_versions(receive_version(&mut stream).unwrap_err());
    }

    #[test]
    fn decode_versioned_checks_the_version_before_the_message() {
        assert_eq!(decode_versioned::<String>(&encode_versioned(&"job")).unwrap(), "job");
        let mut version_only = Vec::new();
        frame::encode_unframed(&999_u32, &mut version_only);
        assert_names_both_versions(decode_versioned::<String>(&version_only).unwrap_err());
    }

    #[test]
    fn check_release_names_both_releases() {
        assert_eq!(check_release(&format_release()), Ok(()));
        let message = check_release("0.0.1 (protocol 1)").unwrap_err().to_string();
        assert!(message.contains("0.0.1 (protocol 1)") && message.contains(&format_release()));
    }
}
