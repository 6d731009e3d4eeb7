//! Limits the nesting depth of values, so that a malicious or cyclic value cannot overflow the
//! stack.

use std::cell::Cell;

use serde::de::{Deserialize, Deserializer, Error};

use super::Status;

/// The maximum number of arrays, records and infos that may enclose a value.
pub const MAX_NESTING: usize = 64;

thread_local! {
    // Serde's derived code has no argument that could carry the depth.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

/// Runs `inner` one nesting level deeper, or fails with `ERR_OUT_OF_RESOURCE` beyond
/// [`MAX_NESTING`]. All code that builds a [`Value`](super::Value) from external input must recurse
/// through this function.
pub fn nested<T>(inner: impl FnOnce() -> T) -> Result<T, Status> {
    struct DepthGuard(usize);
    impl Drop for DepthGuard {
        fn drop(&mut self) {
            DEPTH.set(self.0);
        }
    }

    let outer_depth = DepthGuard(DEPTH.replace(DEPTH.get() + 1));
    if outer_depth.0 < MAX_NESTING { Ok(inner()) } else { Err(Status::ERR_OUT_OF_RESOURCE) }
}

pub(super) fn deserialize<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    input: D,
) -> Result<T, D::Error> {
    nested(|| T::deserialize(input)).map_err(|_| {
        Error::custom(format_args!("a value has more than {MAX_NESTING} levels of nesting"))
    })?
}
