//! Lets `mpirun`, `prte` and OpenPMIx's tools run inside a rank.
//!
//! These programs need OpenPMIx itself: they import its private symbols, or serve clients that use
//! it. The loader would reject them while it relocates them, before any constructor runs. The only
//! code that runs earlier is the resolver of an indirect function, so a resolver recognizes such a
//! program and executes it again without this library and without the rank's variables.
//!
//! A resolver runs before libc and the sanitizers are initialized. It must not allocate or use
//! thread-local storage, and calls no libc function until it has recognized the program.

use std::{
    arch::global_asm,
    ffi::{CStr, c_char},
    ptr, slice,
};

use libc::Elf64_Sym;
use wireup_sys::rank_environment::{
    DEFAULTS_VARIABLE, is_job_assignment, remove_preloaded_library,
};

/// Each program of ORTE, PRRTE and OpenPMIx imports one of these symbols, and no application does.
const LAUNCHER_IMPORTS: [&CStr; 8] = [
    c"orte_daemon",
    c"orte_submit_init",
    c"pmix_class_initialize",
    c"pmix_init_util",
    c"pmix_mca_base_framework_open",
    c"prte",
    c"prte_init_util",
    c"prte_launch",
];

const DT_NULL: isize = 0;
const DT_HASH: isize = 4;
const DT_STRTAB: isize = 5;
const DT_SYMTAB: isize = 6;
const DT_GNU_HASH: isize = 0x6fff_fef5;
const SHN_UNDEF: u16 = 0;

/// The start of `struct r_debug` in `<link.h>`.
#[repr(C)]
struct LoaderState {
    version: i32,
    /// The executable, which is the first of the loaded objects.
    executable: *const LinkMap,
}

/// The start of `struct link_map` in `<link.h>`.
#[repr(C)]
struct LinkMap {
    load_bias: usize,
    name: *const c_char,
    dynamic_section: *const DynamicEntry,
}

/// An `Elf64_Dyn`.
#[repr(C)]
struct DynamicEntry {
    tag: isize,
    value: usize,
}

unsafe extern "C" {
    static _r_debug: LoaderState;
    /// The initial stack: `argc`, the arguments, NULL, the environment, NULL.
    static __libc_stack_end: *mut usize;
}

macro_rules! define_indirect_function {
    ($jump:literal) => {
        // The pointer in the retained section makes the loader call the resolver.
        global_asm!(
            ".pushsection .text.wireup_resolver,\"ax\"",
            ".balign 4",
            ".type wireup_resolver, %gnu_indirect_function",
            concat!("wireup_resolver: ", $jump, " {resolver}"),
            ".popsection",
            ".pushsection .data.rel.ro.wireup_resolver,\"awR\"",
            ".balign 8",
            ".quad wireup_resolver",
            ".popsection",
            resolver = sym resolve_function,
        );
    };
}
#[cfg(target_arch = "x86_64")]
define_indirect_function!("jmp");
#[cfg(target_arch = "aarch64")]
define_indirect_function!("b");

/// Returns the address of the indirect function, which is never called.
extern "C" fn resolve_function() -> usize {
    // SAFETY: the loader has mapped the executable. If a launcher has this library in
    // `LD_PRELOAD`, the library is loaded at start-up, when there is one thread.
    unsafe {
        if is_foreign_launcher(_r_debug.executable) {
            execute_without_library();
        }
    }
    0
}

/// Returns whether `executable` imports one of [`LAUNCHER_IMPORTS`].
///
/// # Safety
/// `executable` is NULL or describes a mapped object.
unsafe fn is_foreign_launcher(executable: *const LinkMap) -> bool {
    // SAFETY: the addresses and counts are those of the object's own dynamic section.
    unsafe {
        let Some(executable) = executable.as_ref() else { return false };
        let names = find_table(executable, DT_STRTAB).cast::<c_char>();
        let symbols = find_table(executable, DT_SYMTAB).cast::<Elf64_Sym>();
        let mut hash_table = find_table(executable, DT_GNU_HASH);
        if hash_table.is_null() {
            hash_table = find_table(executable, DT_HASH);
        }
        if names.is_null() || symbols.is_null() || hash_table.is_null() {
            return false;
        }
        // The second word counts the unhashed symbols, which are the imports, or else all symbols.
        for symbol in slice::from_raw_parts(symbols, *hash_table.add(1) as usize) {
            let name = names.add(symbol.st_name as usize);
            if symbol.st_shndx == SHN_UNDEF
                && LAUNCHER_IMPORTS.iter().any(|import| are_equal(name, import.as_ptr()))
            {
                return true;
            }
        }
        false
    }
}

/// Returns the address in the dynamic entry `tag`, or NULL.
///
/// # Safety
/// `object` describes a mapped object.
unsafe fn find_table(object: &LinkMap, tag: isize) -> *const u32 {
    let mut entry = object.dynamic_section;
    // SAFETY: a dynamic section ends with `DT_NULL`.
    unsafe {
        while !entry.is_null() && (*entry).tag != DT_NULL {
            if (*entry).tag == tag {
                // The loader does not relocate a read-only dynamic section.
                let address = (*entry).value;
                let bias = if address < object.load_bias { object.load_bias } else { 0 };
                return ptr::with_exposed_provenance(address + bias);
            }
            entry = entry.add(1);
        }
    }
    ptr::null()
}

/// Compares two strings without calling libc.
///
/// # Safety
/// Both are NUL-terminated.
unsafe fn are_equal(mut left: *const c_char, mut right: *const c_char) -> bool {
    // SAFETY: neither pointer advances beyond its NUL.
    unsafe {
        while *left == *right && *left != 0 {
            left = left.add(1);
            right = right.add(1);
        }
        *left == *right
    }
}

/// Executes this program again, with the user's environment. Returns if the library is not in
/// `LD_PRELOAD`, or if the program cannot be executed.
///
/// # Safety
/// If the library is in `LD_PRELOAD`, the process has one thread.
unsafe fn execute_without_library() {
    // SAFETY: the kernel lays out the initial stack, whose strings and arrays are writable.
    unsafe {
        let arguments = __libc_stack_end.add(1).cast::<*mut c_char>();
        let environment = arguments.add(*__libc_stack_end + 1);
        let count = (0..).take_while(|&index| !(*environment.add(index)).is_null()).count();
        let assignments = slice::from_raw_parts_mut(environment, count + 1);
        let find_value = |name: &str| {
            assignments[..count].iter().find_map(|&assignment| {
                let text = CStr::from_ptr(assignment).to_bytes();
                let length = text.strip_prefix(name.as_bytes())?.strip_prefix(b"=")?.len();
                Some(ptr::slice_from_raw_parts_mut(
                    assignment.add(name.len() + 1).cast::<u8>(),
                    length,
                ))
            })
        };

        let Some(preload) = find_value("LD_PRELOAD") else { return };
        let length = remove_preloaded_library(&mut *preload);
        let Some(terminator) = (&mut *preload).get_mut(length) else { return };
        *terminator = 0;

        let defaults = find_value(DEFAULTS_VARIABLE).map_or(&[][..], |value| &*value);
        let mut kept_count = 0;
        for index in 0..count {
            if !is_job_assignment(CStr::from_ptr(assignments[index]).to_bytes(), defaults) {
                assignments[kept_count] = assignments[index];
                kept_count += 1;
            }
        }
        assignments[kept_count] = ptr::null_mut();
        let program = ptr::with_exposed_provenance(libc::getauxval(libc::AT_EXECFN) as usize);
        libc::execve(program, arguments.cast(), assignments.as_ptr().cast());
    }
}
