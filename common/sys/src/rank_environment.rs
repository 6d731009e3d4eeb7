//! Distinguishes the variables that wireup set for a rank from those that the user set.
//!
//! wireup's variables are valid for one job on one host, so a spawn or a nested launch must not
//! inherit them. Nothing here allocates, because the library calls it before libc is initialized.

/// The variable that lists the defaults which wireup set, as `NAME=VALUE` assignments. A variable
/// whose value differs from its assignment has since been set by the user.
pub const DEFAULTS_VARIABLE: &str = "PMIX_WIREUP_DEFAULTS";
/// The separator of the assignments in [`DEFAULTS_VARIABLE`]. No default contains it.
pub const DEFAULTS_SEPARATOR: u8 = b',';
/// Is set in a debugger's daemon, whose `PMIx_tool_init` connects it to its agent as a rank.
pub const DEBUGGER_DAEMON_VARIABLE: &str = "PMIX_WIREUP_DEBUGGER_DAEMON";

/// The prefixes of the assignments that identify a rank.
const IDENTITY_PREFIXES: &[&str] = &[
    "MPI_LOCALNRANKS=",
    "MPI_LOCALRANKID=",
    "OMPI_APP_CTX_NUM_PROCS=",
    "OMPI_ARGV=",
    "OMPI_COMMAND=",
    "OMPI_COMM_WORLD_",
    "OMPI_FIRST_RANKS=",
    "OMPI_MCA_initial_wdir=",
    "OMPI_MCA_num_procs=",
    "OMPI_NUM_APP_CTX=",
    "OMPI_UNIVERSE_SIZE=",
    "OMPI_WORLD_",
    "PMIX_NAMESPACE=",
    "PMIX_RANK=",
    "PMIX_WIREUP_",
    "PMI_FD=",
    "PMI_RANK=",
    "PMI_SIZE=",
    "PMI_SPAWNED=",
];

/// The prefix of the file name under which the library is preloaded.
const LIBRARY_PREFIX: &[u8] = b"libpmix.so";

/// Iterates over the assignments in `defaults`, the value of [`DEFAULTS_VARIABLE`].
pub fn split_defaults(defaults: &[u8]) -> impl Iterator<Item = &[u8]> {
    defaults.split(|&byte| byte == DEFAULTS_SEPARATOR).filter(|entry| !entry.is_empty())
}

/// Returns whether `assignment` is one of `defaults`, the value of [`DEFAULTS_VARIABLE`].
pub fn is_default(assignment: &[u8], defaults: &[u8]) -> bool {
    split_defaults(defaults).any(|entry| entry == assignment)
}

/// Returns whether `assignment` identifies a rank or is one of `defaults`.
pub fn is_job_assignment(assignment: &[u8], defaults: &[u8]) -> bool {
    IDENTITY_PREFIXES.iter().any(|prefix| assignment.starts_with(prefix.as_bytes()))
        || is_default(assignment, defaults)
}

/// Returns whether `path` has a file name that [`remove_preloaded_library`] recognizes.
pub fn is_library_path(path: &[u8]) -> bool {
    path.rsplit(|&byte| byte == b'/').next().is_some_and(|name| name.starts_with(LIBRARY_PREFIX))
}

/// Removes every libpmix from `list`, a value of `LD_PRELOAD`, in place. Returns the new length,
/// which is unchanged if the list has no libpmix.
pub fn remove_preloaded_library(list: &mut [u8]) -> usize {
    let (mut start, mut length) = (0, list.len());
    while start < length {
        let separator = list[start..length].iter().position(|byte| b": ".contains(byte));
        let end = separator.map_or(length, |offset| start + offset);
        if !is_library_path(&list[start..end]) {
            start = end + 1;
        } else if end == length {
            return start.saturating_sub(1);
        } else {
            list.copy_within(end + 1..length, start);
            length -= end + 1 - start;
        }
    }
    length
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn remove_preloaded_library_keeps_the_other_entries() {
        for (list, expected) in [
            ("", ""),
            ("/a/libpmix.so", ""),
            ("/a/libpmix.so.2.$PLATFORM:libm.so.6", "libm.so.6"),
            ("x.so /a/libpmix.so.2:libpmix.so y.so:/b/libpmix.so", "x.so y.so"),
            ("/libpmix.so/x.so::y.so:", "/libpmix.so/x.so::y.so:"),
        ] {
            let mut bytes = list.as_bytes().to_vec();
            let length = remove_preloaded_library(&mut bytes);
            assert_eq!(&bytes[..length], expected.as_bytes(), "{list}");
        }
    }

    #[test]
    fn is_job_assignment_excludes_a_default_that_the_user_changed() {
        let is_ours = |text: &str| is_job_assignment(text.as_bytes(), b"A=1,B=2");
        assert!(is_ours("B=2") && is_ours("PMIX_RANK=3"));
        assert!(!is_ours("B=22") && !is_ours("PMIX_MCA_gds=hash") && !is_ours(""));
    }
}
