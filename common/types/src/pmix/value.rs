//! Values of every PMIx type.

use std::{fmt, slice};

use bstr::BString;
use serde::{Deserialize, Serialize};

use super::{DataType, Info, Proc, Range, Rank, Scope, Status, decoding, nesting};

/// A `pmix_value_t`. C types with the same representation have separate variants, because C callers
/// check the exact type tag.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Value {
    // The first two variants must match those of `Borrowed`, which reads the same encoding.
    /// `PMIX_BYTE_OBJECT`
    Bytes(
        #[serde(
            serialize_with = "serde_bytes::serialize",
            deserialize_with = "decoding::deserialize_bytes"
        )]
        Vec<u8>,
    ),
    /// `PMIX_STRING`, which need not be UTF-8.
    String(#[serde(deserialize_with = "decoding::deserialize_bytes")] BString),
    /// `PMIX_UNDEF`: a key with no value.
    #[default]
    Undef,
    /// `PMIX_BOOL`
    Bool(bool),
    /// `PMIX_BYTE`
    Byte(u8),
    /// `PMIX_SIZE`
    Size(usize),
    /// `PMIX_PID`
    Pid(i32),
    /// `PMIX_INT`
    Int(i32),
    /// `PMIX_INT8`
    I8(i8),
    /// `PMIX_INT16`
    I16(i16),
    /// `PMIX_INT32`
    I32(i32),
    /// `PMIX_INT64`
    I64(i64),
    /// `PMIX_UINT`
    Uint(u32),
    /// `PMIX_UINT8`
    U8(u8),
    /// `PMIX_UINT16`
    U16(u16),
    /// `PMIX_UINT32`
    U32(u32),
    /// `PMIX_UINT64`
    U64(u64),
    /// `PMIX_FLOAT`
    Float(f32),
    /// `PMIX_DOUBLE`
    Double(f64),
    /// `PMIX_TIME`: seconds since the epoch.
    Time(i64),
    /// `PMIX_STATUS`
    Status(Status),
    /// `PMIX_PROC_RANK`
    Rank(Rank),
    /// `PMIX_PROC`
    Proc(Proc),
    /// `PMIX_PROC_NSPACE`
    Namespace(String),
    /// `PMIX_POINTER`: an address, which is valid only in the process that supplied it.
    Pointer(usize),
    /// `PMIX_SCOPE`
    Scope(Scope),
    /// `PMIX_DATA_RANGE`
    Range(Range),
    /// Any other enumeration or bit mask, such as `PMIX_PERSIST` or `PMIX_DEVTYPE`.
    Code(DataType, u64),
    /// A string, or a type that C holds by pointer, whose pointer is NULL.
    Null(DataType),
    /// `PMIX_INFO`
    Info(#[serde(deserialize_with = "nesting::deserialize")] Box<Info>),
    /// `PMIX_DATA_ARRAY`, with the type of its elements. In an array of [`DataType::VALUE`], each
    /// element has its own type.
    Array(DataType, #[serde(deserialize_with = "decoding::deserialize_values")] Vec<Value>),
    /// Any other structure, such as `PMIX_ENVAR` or `PMIX_DEVICE_DIST`, as its fields in C
    /// declaration order. A pointer and its count form one [`Value::Array`], as does an argument
    /// vector.
    Record(DataType, #[serde(deserialize_with = "decoding::deserialize_values")] Vec<Value>),
}

impl Value {
    /// Returns the value's C type tag.
    pub fn data_type(&self) -> DataType {
        match self {
            Self::Bytes(_) => DataType::BYTE_OBJECT,
            Self::String(_) => DataType::STRING,
            Self::Undef => DataType::UNDEF,
            Self::Bool(_) => DataType::BOOL,
            Self::Byte(_) => DataType::BYTE,
            Self::Size(_) => DataType::SIZE,
            Self::Pid(_) => DataType::PID,
            Self::Int(_) => DataType::INT,
            Self::I8(_) => DataType::INT8,
            Self::I16(_) => DataType::INT16,
            Self::I32(_) => DataType::INT32,
            Self::I64(_) => DataType::INT64,
            Self::Uint(_) => DataType::UINT,
            Self::U8(_) => DataType::UINT8,
            Self::U16(_) => DataType::UINT16,
            Self::U32(_) => DataType::UINT32,
            Self::U64(_) => DataType::UINT64,
            Self::Float(_) => DataType::FLOAT,
            Self::Double(_) => DataType::DOUBLE,
            Self::Time(_) => DataType::TIME,
            Self::Status(_) => DataType::STATUS,
            Self::Rank(_) => DataType::PROC_RANK,
            Self::Proc(_) => DataType::PROC,
            Self::Namespace(_) => DataType::PROC_NSPACE,
            Self::Pointer(_) => DataType::POINTER,
            Self::Scope(_) => DataType::SCOPE,
            Self::Range(_) => DataType::DATA_RANGE,
            Self::Info(_) => DataType::INFO,
            Self::Array(..) => DataType::DATA_ARRAY,
            Self::Code(data_type, _) | Self::Null(data_type) | Self::Record(data_type, _) => {
                *data_type
            }
        }
    }

    /// Interprets the value as a boolean directive. A directive with no value is true. A string may
    /// be a word such as `yes` or `false`, or a decimal number.
    pub fn as_flag(&self) -> Option<bool> {
        match self {
            Self::Undef | Self::Null(DataType::STRING) => Some(true),
            Self::Bool(flag) => Some(*flag),
            Self::String(text) => {
                let text = text.trim_ascii();
                let equals_text = |word: &&str| text.eq_ignore_ascii_case(word.as_bytes());
                if ["", "y", "yes", "t", "true", "enable", "enabled"].iter().any(equals_text) {
                    Some(true)
                } else if ["n", "no", "f", "false", "disable", "disabled"].iter().any(equals_text) {
                    Some(false)
                } else {
                    let is_number = text.iter().all(u8::is_ascii_digit);
                    is_number.then(|| text.iter().any(|&digit| digit != b'0'))
                }
            }
            _ => None,
        }
    }

    /// Returns the number in a value of any integer type.
    pub fn as_integer(&self) -> Option<i128> {
        Some(match *self {
            Self::I8(number) => number.into(),
            Self::I16(number) => number.into(),
            Self::I32(number)
            | Self::Int(number)
            | Self::Pid(number)
            | Self::Status(Status(number)) => number.into(),
            Self::I64(number) | Self::Time(number) => number.into(),
            Self::U8(number) | Self::Byte(number) => number.into(),
            Self::U16(number) => number.into(),
            Self::U32(number) | Self::Uint(number) | Self::Rank(Rank(number)) => number.into(),
            Self::U64(number) | Self::Code(_, number) => number.into(),
            Self::Size(number) => number as i128,
            _ => return None,
        })
    }

    /// Returns the text of a namespace, or of a string that is valid UTF-8.
    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::String(text) => str::from_utf8(text).ok(),
            Self::Namespace(name) => Some(name),
            _ => None,
        }
    }

    /// Returns the bytes of a byte object or a string.
    pub fn as_bytes(&self) -> Option<&[u8]> {
        match self {
            Self::Bytes(bytes) => Some(bytes),
            Self::String(text) => Some(text),
            _ => None,
        }
    }

    /// Iterates over the processes in an array, or over the value itself if it is a process.
    pub fn procs(&self) -> impl Iterator<Item = &Proc> {
        self.elements().filter_map(|value| match value {
            Self::Proc(proc) => Some(proc),
            _ => None,
        })
    }

    /// Iterates over the infos in an array, or over the value itself if it is an info.
    pub fn infos(&self) -> impl Iterator<Item = &Info> {
        self.elements().filter_map(|value| match value {
            Self::Info(info) => Some(&**info),
            _ => None,
        })
    }

    fn elements(&self) -> slice::Iter<'_, Self> {
        match self {
            Self::Array(_, elements) => elements.iter(),
            single => slice::from_ref(single).iter(),
        }
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bytes(bytes) => write!(f, "{} bytes", bytes.len()),
            Self::String(text) => text.fmt(f),
            Self::Undef | Self::Null(_) => f.write_str("NULL"),
            Self::Bool(flag) => flag.fmt(f),
            Self::Float(number) => number.fmt(f),
            Self::Double(number) => number.fmt(f),
            Self::Status(status) => status.fmt(f),
            Self::Rank(rank) => rank.fmt(f),
            Self::Proc(proc) => proc.fmt(f),
            Self::Namespace(name) => name.fmt(f),
            Self::Pointer(address) => write!(f, "{address:#x}"),
            Self::Scope(scope) => scope.name().to_string_lossy().fmt(f),
            Self::Range(range) => range.name().to_string_lossy().fmt(f),
            Self::Info(info) => write!(f, "{} = {}", info.key, info.value),
            Self::Array(_, values) | Self::Record(_, values) => {
                f.write_str("[")?;
                for (index, value) in values.iter().enumerate() {
                    write!(f, "{}{value}", if index == 0 { "" } else { ", " })?;
                }
                f.write_str("]")
            }
            integer => integer.as_integer().unwrap_or_default().fmt(f),
        }
    }
}

macro_rules! from {
    ($($source:ty => $variant:ident,)*) => {$(
        impl From<$source> for Value {
            fn from(source: $source) -> Self {
                Self::$variant(source.into())
            }
        }
    )*};
}

from! {
    Vec<u8> => Bytes,
    &[u8] => Bytes,
    &str => String,
    String => String,
    BString => String,
    bool => Bool,
    usize => Size,
    i8 => I8,
    i16 => I16,
    i32 => Int,
    i64 => I64,
    u8 => U8,
    u16 => U16,
    u32 => U32,
    u64 => U64,
    f32 => Float,
    f64 => Double,
    Status => Status,
    Rank => Rank,
    Proc => Proc,
    Scope => Scope,
    Range => Range,
    Info => Info,
}

impl From<Vec<Proc>> for Value {
    fn from(procs: Vec<Proc>) -> Self {
        Self::Array(DataType::PROC, procs.into_iter().map(Self::from).collect())
    }
}

impl From<Vec<Info>> for Value {
    fn from(infos: Vec<Info>) -> Self {
        Self::Array(DataType::INFO, infos.into_iter().map(Self::from).collect())
    }
}
