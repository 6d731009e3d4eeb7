//! Argument vectors and environments.

use std::ffi::c_int;
use std::mem::ManuallyDrop;

use wireup_types::{Status, alloc_check};

use crate::Result;
use crate::boundary::{Str, guard, guard_or, require};
use crate::heap::{Argv, MallocString};

/// A vector that the caller still owns.
type BorrowedArgv = ManuallyDrop<Argv>;

unsafe extern "C" {
    static mut environ: *mut MallocString;
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Argv_count(argv: BorrowedArgv) -> c_int {
    argv.as_strings().len().try_into().unwrap_or(c_int::MAX)
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Argv_append_nosize(argv: Option<&mut Argv>, argument: Str) -> Status {
    guard(|| require(argv)?.insert(usize::MAX, require(argument.bytes())?))
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Argv_prepend_nosize(argv: Option<&mut Argv>, argument: Str) -> Status {
    guard(|| require(argv)?.insert(0, require(argument.bytes())?))
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Argv_append_unique_nosize(argv: Option<&mut Argv>, argument: Str) -> Status {
    guard(|| {
        let (argv, argument) = (require(argv)?, require(argument.bytes())?);
        if argv.iter_bytes().any(|existing| existing == argument) {
            Ok(())
        } else {
            argv.insert(usize::MAX, argument)
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Argv_free(argv: Argv) {
    drop(argv);
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Argv_copy(argv: BorrowedArgv) -> Argv {
    guard_or(Argv::default(), || Argv::new(argv.iter_bytes()))
}

/// A trailing delimiter does not produce an empty last argument.
#[unsafe(no_mangle)]
extern "C" fn PMIx_Argv_split_inter(text: Str, delimiter: c_int, keep_empty: bool) -> Argv {
    guard_or(Argv::default(), || {
        let delimiter = delimiter as u8;
        let pieces = require(text.bytes())?.split_inclusive(|&byte| byte == delimiter);
        let arguments = pieces.map(|piece| piece.strip_suffix(&[delimiter]).unwrap_or(piece));
        Argv::new(arguments.filter(|argument| keep_empty || !argument.is_empty()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Argv_split(text: Str, delimiter: c_int) -> Argv {
    PMIx_Argv_split_inter(text, delimiter, false)
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Argv_split_with_empty(text: Str, delimiter: c_int) -> Argv {
    PMIx_Argv_split_inter(text, delimiter, true)
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Argv_join(argv: BorrowedArgv, delimiter: c_int) -> MallocString {
    guard_or(MallocString::default(), || {
        MallocString::from_writer(|text| {
            argv.iter_bytes().enumerate().try_for_each(|(index, argument)| {
                text.write_all(&[delimiter as u8][..index.min(1)]).and(text.write_all(argument))
            })
        })
    })
}

/// Sets `name` in `env`. If that is the process's own environment, a NULL value unsets it.
#[unsafe(no_mangle)]
unsafe extern "C" fn PMIx_Setenv(name: Str, value: Str, overwrite: bool, env: *mut Argv) -> Status {
    guard(|| {
        let name = require(name.get())?;
        // SAFETY: the caller's contract, under which no other thread uses the environment. `env`
        // may be the address of `environ`, so it is not borrowed while libc writes there.
        let return_code = unsafe {
            if require(env.as_ref())?.as_ptr() != environ {
                let value = value.bytes().unwrap_or_default();
                return set_variable(&mut *env, name.to_bytes(), value, overwrite);
            }
            match value.get() {
                Some(value) => libc::setenv(name.as_ptr(), value.as_ptr(), overwrite.into()),
                None => libc::unsetenv(name.as_ptr()),
            }
        };
        if return_code == 0 { Ok(()) } else { Err(Status::ERR_BAD_PARAM) }
    })
}

/// Sets `name` in an environment vector that the caller owns.
pub fn set_variable(env: &mut Argv, name: &[u8], value: &[u8], overwrite: bool) -> Result {
    alloc_check::check_available(name.len() + value.len())?;
    let entry = [name, b"=", value].concat();
    let existing =
        env.iter_bytes().position(|argument| argument.starts_with(&entry[..=name.len()]));
    match existing {
        None => env.insert(usize::MAX, &entry),
        Some(index) if overwrite => env.replace(index, &entry),
        Some(_) => Err(Status::ERR_EXISTS),
    }
}
