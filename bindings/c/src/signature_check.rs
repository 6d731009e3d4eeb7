//! Fails to compile unless each exported function matches its row in [`wireup_abi::signatures`].

use std::mem::ManuallyDrop;

use wireup_abi::signatures::*;
use wireup_protocol::tool::Channels;
use wireup_types::DataType;

use crate::boundary::{Out, Str};
use crate::calls::{
    data::*, directory::*, event::*, group::*, inline_wait::*, job::*, query::*, session::*,
    topology::*,
};
use crate::server::{calls::*, resources::*, tool::*};
use crate::support::strings::*;

/// A parameter type that has the same representation as the declared type `D`.
trait Represents<D> {}

impl<T> Represents<T> for T {}
impl<T> Represents<*const T> for Option<&T> {}
impl<T> Represents<*mut T> for Option<&mut T> {}
impl<T> Represents<*mut T> for Out<'_, T> {}
impl Represents<*const c_char> for Str<'_> {}
impl Represents<*const MallocString> for ManuallyDrop<Argv> {}
impl Represents<c_int> for Status {}
impl Represents<u16> for DataType {}
impl Represents<u16> for Channels {}

fn declared_as<D, T: Represents<D>>() -> T {
    unreachable!("the calls are only type-checked")
}

macro_rules! check_signatures {
    ($($name:ident($($argument:ty),* $(=> $callback:ident)?) -> $result:ty;)*) => {$(
        #[allow(unused_unsafe, reason = "only some of the functions are unsafe")]
        // SAFETY: the closure is never called.
        const _: fn() -> $result = || unsafe {
            $name(
                $(declared_as::<$argument, _>(),)*
                $(declared_as::<Option<$callback>, _>(), declared_as::<Context, _>())?
            )
        };
    )*};
}

wireup_abi::with_signatures!(check_signatures);
