//! Tables of constants, in which each name is written once.

/// Concatenates string literals into a `&'static CStr`.
macro_rules! c_str {
    ($($part:expr),*) => {
        match std::ffi::CStr::from_bytes_with_nul(concat!($($part,)* "\0").as_bytes()) {
            Ok(text) => text,
            Err(_) => panic!("a constant's name must not contain NUL"),
        }
    };
}

/// Defines the named constants of a numeric newtype, their C names, and a `Display` that prints
/// those names.
macro_rules! constants {
    ($type:ident, $prefix:literal: $($name:ident = $value:expr,)*) => {
        impl $type {
            $(
                #[doc = concat!("`", $prefix, stringify!($name), "`")]
                pub const $name: Self = Self($value);
            )*

            /// The C name and the value of every constant.
            pub const ALL: &[(&std::ffi::CStr, Self)] =
                &[$(($crate::pmix::table::c_str!($prefix, stringify!($name)), Self::$name)),*];

            /// Returns the C name, if this value has one.
            pub fn name(self) -> Option<&'static std::ffi::CStr> {
                Self::ALL.iter().find(|(_, value)| *value == self).map(|&(name, _)| name)
            }

            /// Returns the constant whose C name is `name`.
            pub fn from_name(name: &str) -> Option<Self> {
                let entry = Self::ALL.iter().find(|(c_name, _)| c_name.to_bytes() == name.as_bytes());
                entry.map(|&(_, value)| value)
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                match self.name() {
                    Some(name) => f.pad(&name.to_string_lossy()),
                    None => std::fmt::Display::fmt(&self.0, f),
                }
            }
        }

        impl std::fmt::Debug for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                std::fmt::Display::fmt(self, f)
            }
        }
    };
}

pub(super) use {c_str, constants};
