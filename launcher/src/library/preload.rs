//! Chooses the entry of `LD_PRELOAD` that loads the library.

use std::{
    fs,
    os::unix::{ffi::OsStrExt, fs::symlink},
    path::{Path, PathBuf},
};

use wireup_sys::{install_paths::SONAME, rank_environment::is_library_path};

use super::find_library;
use crate::{channel::StartError, error::ErrorContext};

/// The loader of 32-bit x86 programs, which prints an error for a 64-bit library.
const LOADER_32_BIT: &str = "/lib/ld-linux.so.2";
/// The values to which the loaders expand `$PLATFORM`.
const PLATFORMS_64_BIT: [&str; 3] = ["x86_64", "haswell", "xeon_phi"];
const PLATFORMS_32_BIT: [&str; 2] = ["i586", "i686"];

/// Returns the entry of `LD_PRELOAD` for this host. If the library's own path is unsuitable, this
/// creates links in the first suitable one of `directories`.
pub fn create_preload_entry<'a>(
    mut directories: impl Iterator<Item = &'a Path>,
) -> Result<PathBuf, StartError> {
    let library = find_library().map_err(|error| StartError::Library(error.to_string()))?;
    let has_32_bit_loader = cfg!(target_arch = "x86_64") && Path::new(LOADER_32_BIT).exists();
    let is_valid = is_preloadable(&library) && is_library_path(library.as_os_str().as_bytes());
    if is_valid && !has_32_bit_loader {
        return Ok(library);
    }
    let Some(directory) = directories.find(|directory| is_preloadable(directory)) else {
        let error = StartError::UnpreloadablePath(library.display().to_string());
        return if is_valid { Ok(library) } else { Err(error) };
    };
    let link = directory.join(SONAME);
    let get_variant = |platform| link.with_added_extension(platform);
    if !link.is_symlink() {
        let create_files = || {
            if has_32_bit_loader {
                for platform in PLATFORMS_64_BIT {
                    symlink(&library, get_variant(platform))?;
                }
                for platform in PLATFORMS_32_BIT {
                    fs::write(get_variant(platform), build_empty_32_bit_library())?;
                }
            }
            symlink(&library, &link)
        };
        create_files().context(format_args!("preload {}", library.display()))?;
    }
    Ok(if has_32_bit_loader { get_variant("$PLATFORM") } else { link })
}

/// `LD_PRELOAD` has no quoting.
fn is_preloadable(path: &Path) -> bool {
    !path.as_os_str().as_bytes().iter().any(|byte| b" :$".contains(byte))
}

/// Returns an i386 shared object without code or symbols, so it also loads from a `noexec` mount.
fn build_empty_32_bit_library() -> Vec<u8> {
    const HEADER_BYTES: u32 = 52;
    const SEGMENT_HEADER_BYTES: u32 = 32;
    const SEGMENT_COUNT: u32 = 3;
    const DYNAMIC_OFFSET: u32 = HEADER_BYTES + SEGMENT_COUNT * SEGMENT_HEADER_BYTES;
    const DYNAMIC_BYTES: u32 = 24;
    /// Sixteen zero bytes are both the null symbol and the empty string table.
    const TABLE_OFFSET: u32 = DYNAMIC_OFFSET + DYNAMIC_BYTES;
    const FILE_BYTES: u32 = TABLE_OFFSET + 16;
    const DT_STRTAB: u32 = 5;
    const DT_SYMTAB: u32 = 6;

    let pack_halves = |low: u32, high: u32| low | high << 16;
    let describe_segment = |kind, offset, size, alignment| {
        [kind, offset, offset, offset, size, size, libc::PF_R | libc::PF_W, alignment]
    };
    let sections: [&[u32]; 8] = [
        // e_ident: the magic number; 32-bit, little-endian, version 1.
        &[u32::from_le_bytes(*b"\x7fELF"), u32::from_le_bytes([1, 1, 1, 0]), 0, 0],
        // e_type and e_machine, e_version, e_entry, e_phoff, e_shoff, e_flags.
        &[pack_halves(libc::ET_DYN.into(), libc::EM_386.into()), 1, 0, HEADER_BYTES, 0, 0],
        // e_ehsize and e_phentsize, e_phnum; no section headers.
        &[pack_halves(HEADER_BYTES, SEGMENT_HEADER_BYTES), SEGMENT_COUNT, 0],
        &describe_segment(libc::PT_LOAD, 0, FILE_BYTES, 4096),
        &describe_segment(libc::PT_DYNAMIC, DYNAMIC_OFFSET, DYNAMIC_BYTES, 4),
        // Without this segment, the loader would make the program's stack executable.
        &describe_segment(libc::PT_GNU_STACK, 0, 0, 16),
        &[DT_STRTAB, TABLE_OFFSET, DT_SYMTAB, TABLE_OFFSET, 0, 0],
        &[0; 4],
    ];
    sections.concat().into_iter().flat_map(u32::to_le_bytes).collect()
}
