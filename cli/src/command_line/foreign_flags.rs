//! The flags of Open MPI's, MPICH's and Intel MPI's launchers that wireup does not define.
//!
//! `docs/mpirun.md` lists each flag that is refused or has no effect.

use super::rule::{
    Action::{self, *},
    Flag, Rule, expand_template, parse_boolean, select_by_boolean,
};
use crate::personality::Personality;

pub const USE_LOGGING: &str = "-v logs the launch on every host";
pub const USE_TMPDIR: &str = "each host uses its own TMPDIR";
pub const USE_NUMACTL: &str = "run the program under numactl";
const USE_PS: &str = "`wireup ps` lists the ranks of a running job";
const USE_DEBUGGER: &str =
    "start the debugger as the program, or attach it to a rank that `wireup ps` lists";
const NO_DAEMON: &str = "every job starts and ends its own daemons";
const NO_RESTART: &str = "ranks are never restarted; --keep-going lets the others continue";

/// These apply under every name, unless wireup defines a flag of the same name.
#[rustfmt::skip]
pub const COMMON_RULES: &[Rule] = &[
    // Open MPI
    Rule("c", 1, Rewrite("--np {0}")),
    Rule("omca", 2, Rewrite("--mca {0} {1}")),
    Rule("gmca gomca", 2, Rewrite("--gmca {0} {1}")),
    Rule("gprtemca", 2, Rewrite("--prtemca {0} {1}")),
    Rule("am amca", 1, Rewrite("--tune {0}")),
    Rule("set-env", 1, Rewrite("--export {0}")),
    Rule("byslot", 0, Rewrite("--map-by slot")),
    Rule("bynode", 0, Rewrite("--map-by node")),
    Rule("bycore", 0, Rewrite("--map-by core")),
    Rule("bysocket", 0, Rewrite("--map-by package")),
    Rule("bind-to-core", 0, Rewrite("--bind-to core")),
    Rule("bind-to-socket", 0, Rewrite("--bind-to package")),
    Rule("bind-to-none", 0, Rewrite("--bind-to none")),
    Rule("ppr", 1, Rewrite("--map-by ppr:{0}")),
    Rule("output", 1, Convert(convert_output)),
    Rule("display", 1, Convert(convert_display)),
    Rule("runtime-options rtos", 1, Convert(convert_runtime_options)),
    Rule("do-not-launch", 0, Rewrite("--dry-run")),
    Rule("display-devel-map display-diffable-map", 0, Rewrite("--display-map")),
    Rule("display-devel-allocation", 0, Rewrite("--display-allocation")),
    Rule("enable-recovery", 0, Rewrite("--keep-going")),
    Rule("spawn-timeout", 1, Rewrite("--launch-timeout {0}")),
    Rule("stream-buffering", 1, Rewrite("--gmca ompi_stream_buffering {0}")),
    Rule("initial-errhandler", 1, Rewrite("--gmca mpi_initial_errhandler {0}")),
    Rule("memory-alloc-kinds", 1, Rewrite("--gmca mpi_memory_alloc_kinds {0}")),
    Rule("display-comm", 0, Rewrite("--gmca ompi_display_comm mpi_init")),
    Rule("display-comm-finalize", 0, Rewrite("--gmca ompi_display_comm mpi_finalize")),
    Rule("allow-run-as-root q quiet noprefix no-app-prefix hetero-nodes novm use-regexp do-not-resolve \
          disable-recovery show-progress report-state-on-timeout leave-session-attached no-ready-msg \
          fwd-mpirun-port", 0, Ignore),
    Rule("personality", 1, Select(|name| if name.starts_with("ompi") { Ignore } else { Refuse("call wireup as mpirun or mpiexec.hydra") })),
    Rule("d debug-devel debug-daemons debug-daemons-file", 0, Warn(USE_LOGGING)),
    Rule("display-topo", 0, Warn("`wireup topo` prints a host's topology")),
    Rule("pmixmca gpmixmca", 2, Warn("wireup's PMIx library has no MCA parameters")),
    Rule("tmpdir", 1, Warn(USE_TMPDIR)),
    Rule("output-proctable report-pid report-uri report-events", 0, Refuse(USE_PS)),
    Rule("xml xml-file", 0, Refuse("--tag-output labels each line with its rank and stream")),
    Rule("xterm", 0, Refuse("--output-filename gives each rank a file")),
    Rule("debug debugger tv stop-on-exec stop-in-init stop-in-app gdb gdba", 0, Refuse(USE_DEBUGGER)),
    Rule("s preload-binary preload-files", 0, Refuse("put the files on a shared file system, or copy them to each host")),
    Rule("set-cwd-to-session-dir", 0, Refuse("pass --wdir")),
    Rule("add-host add-hostfile max-vm-size", 0, Refuse("list the job's hosts with --host or --hostfile")),
    Rule("dvm hnp ompi-server nameserver system-server singleton keepalive terminate", 0, Refuse(NO_DAEMON)),
    Rule("continuous max-restarts", 0, Refuse(NO_RESTART)),
    Rule("report-child-jobs-separately", 0, Refuse("the first failure in any namespace determines the exit status")),
    Rule("forward-signals", 0, Refuse("QUIT, USR1, USR2, ALRM, TSTP and CONT are always forwarded")),
    Rule("set-sid", 0, Refuse("run the launcher under setsid")),
    Rule("unset-env", 0, Refuse("run the program under `env -u NAME`")),
    Rule("index-argv-by-rank", 0, Refuse("a wrapper script can read OMPI_COMM_WORLD_RANK")),
    Rule("pmix-prefix app-pmix-prefix", 0, Refuse("WIREUP_LIBRARY selects the PMIx library")),
    Rule("cf cartofile gpu-support", 0, Refuse("--map-by and --bind-to use each host's own topology")),

    // MPICH and Intel MPI
    Rule("f machine", 1, Rewrite("--hostfile {0}")),
    Rule("hostlist", 1, Rewrite("--host {0}")),
    Rule("configfile", 1, Rewrite("--app {0}")),
    Rule("env", 2, Rewrite("--export {0}={1}")),
    Rule("genv", 2, Rewrite("--global-export {0}={1}")),
    Rule("envlist", 1, Convert(|names| Ok(export_only("envnone", "export", names)))),
    Rule("genvlist", 1, Convert(|names| Ok(export_only("genvnone", "global-export", names)))),
    Rule("perhost grr", 1, Rewrite("--ranks-per-node {0}")),
    Rule("rr", 0, Rewrite("--map-by node")),
    Rule("binding", 1, Rewrite("--bind-to {0}")),
    Rule("l prepend-rank", 0, Convert(|_| Ok(vec![Flag::new("prepend-pattern", ["[%r] "])]))),
    Rule("bootstrap", 1, Rewrite("--launcher {0}")),
    Rule("launcher-exec bootstrap-exec", 1, Rewrite("--launch-agent {0}")),
    Rule("bootstrap-exec-args", 1, Rewrite("--launch-agent-args {0}")),
    Rule("iface", 1, Rewrite("--interface {0} --global-export MPIR_CVAR_NEMESIS_TCP_NETWORK_IFACE={0}")),
    Rule("disable-auto-cleanup", 0, Rewrite("--keep-going")),
    Rule("skip-launch-node", 0, Rewrite("--nolocal")),
    Rule("print-rank-map", 0, Rewrite("--display-map")),
    Rule("info", 0, Rewrite("--version")),
    Rule("disable-x enable-auto-cleanup enable-hostname-propagation \
          disable-hostname-propagation ordered-output", 0, Ignore),
    Rule("demux topolib localhost", 1, Ignore),
    Rule("rmk", 1, Select(|name| if name == "user" { Warn("-f and -hosts replace an allocation") } else { Ignore })),
    Rule("usize", 1, Select(|size| if size == "SYSTEM" { Ignore } else { Refuse("the universe size is the number of slots") })),
    Rule("membind", 1, Select(|policy| if ["none", "firsttouch"].contains(&policy) { Ignore } else { Refuse(USE_NUMACTL) })),
    Rule("print-all-exitcodes", 0, Warn("--keep-going reports each rank that fails")),
    Rule("profile", 0, Warn(USE_LOGGING)),
    Rule("pmi-port", 0, Refuse("ranks connect through PMI_FD")),
    Rule("enable-x", 0, Refuse("pass --launch-agent 'ssh -X'")),
    Rule("rankmap order-nodes", 0, Refuse("pass --rankfile, or order the host list")),
    Rule("hybrid-hosts", 0, Refuse("every host needs wireup at the same path")),
    Rule("gpus-per-proc g", 1, Select(|count| if count == "1" { Rewrite("--nearest-gpu") } else { Refuse("--nearest-gpu gives each rank one GPU") })),
    Rule("gwdir gpath", 0, Refuse("give each program -wdir or -path")),
    Rule("genvexcl envexcl", 0, Refuse("-genvlist names the variables to forward")),
    Rule("trace aps mps gtool check_mpi", 0, Refuse("start the tool as the program")),
];

/// Returns the flags that mean something else under `personality` than under `wireup run`.
#[rustfmt::skip]
pub fn get_overrides(personality: Personality) -> &'static [Rule] {
    match personality {
        Personality::Wireup => &[],
        Personality::OpenMpi => &[
            Rule("launch-agent", 1, Refuse("wireup is its own daemon; --prtemca plm_ssh_agent CMD replaces ssh")),
            Rule("timeout", 1, TIMEOUT),
            Rule("with-ft", 1, Select(|kind| match kind {
                "ulfm" | "mpi" => Rewrite("--with-ft ulfm"),
                _ => select_by_boolean(kind, Rewrite("--with-ft ulfm"), Ignore),
            })),
        ],
        Personality::Hydra => &[
            Rule("s", 0, Refuse("--stdin selects the one rank that reads standard input")),
            Rule("tune", 0, Refuse("set I_MPI_TUNING_BIN")),
            Rule("memory-alloc-kinds", 0, Refuse("request the kinds through a session's info")),
        ],
    }
}

/// A timeout of 0 or -1 means none.
pub const TIMEOUT: Action =
    Select(
        |seconds| if ["0", "-1"].contains(&seconds) { Ignore } else { Rewrite("--timeout {0}") },
    );

/// Forwards only the variables in the comma-separated `names`.
fn export_only(none_flag: &str, export_flag: &str, names: &str) -> Vec<Flag> {
    let exports = names.split(',').filter(|name| !name.is_empty());
    let first = Flag { name: none_flag.into(), values: Vec::new() };
    [first].into_iter().chain(exports.map(|name| Flag::new(export_flag, [name]))).collect()
}

/// Converts a comma-separated list of `NAME[=VALUE]`. `directives` gives each name's flags. A name
/// may be abbreviated to a prefix; the first match counts.
fn convert_directives(list: &str, directives: &[(&str, &str)]) -> Option<Vec<Flag>> {
    let mut flags = Vec::new();
    for item in list.split(',') {
        let (name, value) = item.split_once('=').unwrap_or((item, "true"));
        let name = name.to_ascii_lowercase();
        let (_, template) = (directives.iter())
            .find(|(full_name, _)| !name.is_empty() && full_name.starts_with(&name))?;
        match template.contains("{0}") {
            true if !item.contains('=') => return None,
            false if parse_boolean(value) == Some(false) => {}
            _ => flags.extend(expand_template(template, &[value.into()])),
        }
    }
    Some(flags)
}

fn convert_output(list: &str) -> Result<Vec<Flag>, &'static str> {
    const DIRECTIVES: &[(&str, &str)] = &[
        ("tag", "--tag-output"),
        ("tag-detailed", "--tag-output-detailed"),
        ("timestamp", "--timestamp-output"),
        ("merge-stderr-to-stdout", "--merge-stderr-to-stdout"),
        ("file", "--output-filename {0}"),
        ("directory", "--output-directory {0}"),
    ];
    // A qualifier may follow any directive.
    let (mut list, mut is_nocopy) = (list.to_owned(), false);
    for qualifier in [":nocopy", ":copy", ":raw"] {
        let lowercase = list.to_ascii_lowercase();
        let is_whole_word = |&(index, _): &(usize, _)| {
            matches!(list.as_bytes().get(index + qualifier.len()), None | Some(b',' | b':'))
        };
        if let Some((index, _)) = lowercase.match_indices(qualifier).find(is_whole_word) {
            list.replace_range(index..index + qualifier.len(), "");
            is_nocopy |= qualifier == ":nocopy";
        }
    }
    let mut flags = match list.as_str() {
        "" => Vec::new(),
        list => convert_directives(list, DIRECTIVES).ok_or(
            "the directives are tag, tag-detailed, timestamp, merge, file=NAME and dir=DIR",
        )?,
    };
    if is_nocopy {
        flags.iter_mut().flat_map(|flag| &mut flag.values).for_each(|name| name.push(":nocopy"));
    }
    Ok(flags)
}

fn convert_display(list: &str) -> Result<Vec<Flag>, &'static str> {
    const DIRECTIVES: &[(&str, &str)] = &[
        ("allocation", "--display-allocation"),
        ("bindings", "--report-bindings"),
        ("map-devel", "--display-map"),
    ];
    convert_directives(list, DIRECTIVES).ok_or("the directives are allocation, bindings and map")
}

fn convert_runtime_options(list: &str) -> Result<Vec<Flag>, &'static str> {
    const DIRECTIVES: &[(&str, &str)] = &[
        ("donotlaunch", "--dry-run"),
        ("recoverable", "--keep-going"),
        ("timeout", "--timeout {0}"),
        ("spawn-timeout", "--launch-timeout {0}"),
        ("notifyerrors", ""),
        ("show-progress", ""),
        ("report-state-on-timeout", ""),
    ];
    convert_directives(list, DIRECTIVES)
        .ok_or("the options are donotlaunch, recoverable, notifyerrors, timeout=SECONDS and spawn-timeout=SECONDS")
}
