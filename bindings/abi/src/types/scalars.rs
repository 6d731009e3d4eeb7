//! Numbers, enumerations and bit masks.

use wireup_types::{DataType, Range, Rank, Scope, Status, Value};

use super::Element;
use crate::Result;

/// Defines a wrapper per row: its tag, how it becomes a value, and the values it is made from.
macro_rules! scalars {
    ($(
        $name:ident($inner:ty) = $tag:ident, |$number:ident| $wrap:expr, { $($from:pat => $unwrap:expr),* };
    )*) => {$(
        #[doc = concat!("`PMIX_", stringify!($tag), "`")]
        #[derive(Default)]
        #[repr(transparent)]
        pub struct $name(pub $inner);

        impl Element for $name {
            const TYPE: DataType = DataType::$tag;

            fn convert(&self) -> Result<Value> {
                let $number = self.0;
                Ok($wrap)
            }

            fn from_value(value: &Value) -> Result<Self> {
                match *value {
                    $($from => Ok(Self($unwrap)),)*
                    _ => Err(Status::ERR_TYPE_MISMATCH),
                }
            }
        }
    )*};
}

/// Types that the `Value` variant of the same name holds unchanged.
macro_rules! numbers {
    ($($name:ident($inner:ty) = $tag:ident,)*) => {
        scalars! { $($name($inner) = $tag, |number| Value::$name(number), { Value::$name(number) => number };)* }
    };
}

/// Types that [`Value::Code`] holds.
macro_rules! codes {
    ($($name:ident($inner:ty) = $tag:ident,)*) => {
        scalars! {$(
            $name($inner) = $tag, |number| Value::Code(Self::TYPE, number.into()),
            { Value::Code(Self::TYPE, number) => narrow(number)? };
        )*}
    };
}

fn narrow<T: TryFrom<u64>>(code: u64) -> Result<T> {
    T::try_from(code).map_err(|_| Status::ERR_TYPE_MISMATCH)
}

numbers! {
    Byte(u8) = BYTE,
    Size(usize) = SIZE,
    Pid(i32) = PID,
    Int(i32) = INT,
    I8(i8) = INT8,
    I16(i16) = INT16,
    I32(i32) = INT32,
    I64(i64) = INT64,
    Uint(u32) = UINT,
    U8(u8) = UINT8,
    U16(u16) = UINT16,
    U32(u32) = UINT32,
    U64(u64) = UINT64,
    Float(f32) = FLOAT,
    Double(f64) = DOUBLE,
    Time(i64) = TIME,
    Pointer(usize) = POINTER,
}

codes! {
    Persistence(u8) = PERSIST,
    Command(u8) = COMMAND,
    Directives(u32) = INFO_DIRECTIVES,
    Tag(u16) = DATA_TYPE,
    ProcState(u8) = PROC_STATE,
    JobState(u8) = JOB_STATE,
    LinkState(u8) = LINK_STATE,
    AllocDirective(u8) = ALLOC_DIRECTIVE,
    AllocInheritance(u8) = ALLOC_INHERIT,
    BlockDirective(u8) = RESBLOCK_DIRECTIVE,
    Channel(u16) = IOF_CHANNEL,
    DeviceType(u64) = DEVTYPE,
    Locality(u16) = LOCTYPE,
    StorageMedium(u64) = STOR_MEDIUM,
    StorageAccess(u64) = STOR_ACCESS,
    StoragePersistence(u64) = STOR_PERSIST,
    StorageAccessType(u16) = STOR_ACCESS_TYPE,
}

scalars! {
    Undef(()) = UNDEF, |_unit| Value::Undef, { Value::Undef => () };
    // Not Rust's `bool`, for which any byte but 0 or 1 would be undefined behaviour.
    Bool(u8) = BOOL, |number| Value::Bool(number != 0), { Value::Bool(flag) => flag.into() };
    CStatus(i32) = STATUS, |number| Status(number).into(), { Value::Status(status) => status.0 };
    CRank(u32) = PROC_RANK, |number| Rank(number).into(), { Value::Rank(rank) => rank.0 };
    // A number that is not in the enumeration must still round-trip unchanged.
    CScope(u8) = SCOPE,
        |number| Scope::try_from(number).map_or(Value::Code(Self::TYPE, number.into()), Value::Scope),
        { Value::Scope(scope) => scope as u8, Value::Code(Self::TYPE, number) => narrow(number)? };
    CRange(u8) = DATA_RANGE,
        |number| Range::try_from(number).map_or(Value::Code(Self::TYPE, number.into()), Value::Range),
        { Value::Range(range) => range as u8, Value::Code(Self::TYPE, number) => narrow(number)? };
}
