//! The scope of a value, and the range of an event or of published data.

use std::ffi::CStr;

use serde::{Deserialize, Serialize};

use super::Status;
use super::table::c_str;

macro_rules! byte_enum {
    ($(#[$doc:meta])* $type:ident {
        $($(#[$variant_doc:meta])* $variant:ident = $value:literal as $name:literal,)*
    }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[repr(u8)]
        pub enum $type {
            $($(#[$variant_doc])* $variant = $value,)*
        }

        impl $type {
            /// Returns the constant's C name.
            pub fn name(self) -> &'static CStr {
                match self {
                    $(Self::$variant => const { c_str!($name) },)*
                }
            }
        }

        impl TryFrom<u8> for $type {
            type Error = Status;

            fn try_from(number: u8) -> Result<Self, Status> {
                match number {
                    $($value => Ok(Self::$variant),)*
                    _ => Err(Status::ERR_BAD_PARAM),
                }
            }
        }
    };
}

byte_enum! {
    /// The processes that may get a value that was put.
    Scope {
        /// Processes on the same node.
        Local = 1 as "PMIX_LOCAL",
        /// Processes on other nodes.
        Remote = 2 as "PMIX_REMOTE",
        /// Every process.
        Global = 3 as "PMIX_GLOBAL",
        /// Only the process that put the value.
        Internal = 4 as "PMIX_INTERNAL",
    }
}

byte_enum! {
    /// The processes that receive an event, or that may look up published data.
    Range {
        /// The call's default range.
        Undefined = 0 as "PMIX_RANGE_UNDEF",
        /// The host only.
        ResourceManager = 1 as "PMIX_RANGE_RM",
        /// Processes on the same node.
        Local = 2 as "PMIX_RANGE_LOCAL",
        /// Processes of the same namespace.
        Namespace = 3 as "PMIX_RANGE_NAMESPACE",
        /// Processes of the same session.
        Session = 4 as "PMIX_RANGE_SESSION",
        /// Every process.
        Global = 5 as "PMIX_RANGE_GLOBAL",
        /// The processes that a directive lists.
        Custom = 6 as "PMIX_RANGE_CUSTOM",
        /// The calling process.
        ProcLocal = 7 as "PMIX_RANGE_PROC_LOCAL",
    }
}
