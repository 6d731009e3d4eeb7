//! Remedies for errors that a system resource limit causes.

use rustix::io::Errno;

/// The remedy for an allocation failure.
pub const OUT_OF_MEMORY_REMEDY: &str =
    "raise `ulimit -v` and `ulimit -d`, or give the job more memory";

/// Returns the remedy if `error` indicates that a system resource limit was reached.
pub fn suggest_remedy(error: Errno) -> Option<&'static str> {
    Some(match error {
        Errno::MFILE | Errno::TOOMANYREFS => "raise `ulimit -n`",
        Errno::NFILE => "raise fs.file-max",
        Errno::FBIG => "raise `ulimit -f`, which counts shared memory too",
        // Creating a thread also fails with `EAGAIN` if its stack cannot be mapped.
        Errno::AGAIN => {
            "raise `ulimit -u` or the cgroup's pids.max, or else `ulimit -v` and `ulimit -d`"
        }
        Errno::NOMEM => OUT_OF_MEMORY_REMEDY,
        _ => return None,
    })
}

/// Makes this process eligible for the OOM killer, if it has inherited the exemption of a system
/// daemon such as slurmstepd. A container's milder adjustment is kept.
pub fn reset_oom_exemption() {
    const PATH: &str = "/proc/self/oom_score_adj";
    if std::fs::read_to_string(PATH).is_ok_and(|score| matches!(score.trim(), "-999" | "-1000")) {
        // Raising the score needs no privilege, so this fails only if /proc is read-only.
        let _ = std::fs::write(PATH, "0");
    }
}
