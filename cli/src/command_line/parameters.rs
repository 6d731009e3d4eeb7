//! The MCA parameters that configure Open MPI's launcher instead of its library.

use std::ffi::OsString;

use super::{
    Environment, Result, files,
    foreign_flags::{USE_LOGGING, USE_TMPDIR},
    reader::Reader,
    rule::{
        Action::{self, *},
        Flag, Rule, expand_template, select_by_boolean,
    },
};
use crate::personality::Personality;

/// The names are those of Open MPI 5, and those of Open MPI 4 after [`normalize_name`].
#[rustfmt::skip]
pub const PARAMETER_RULES: &[Rule] = &[
    Rule("plm", 1, Select(select_launcher)),
    Rule("plm_ssh_agent prte_rsh_agent prte_ssh_agent", 1, Convert(convert_launch_agent)),
    Rule("plm_ssh_args plm_slurm_args", 1, Select(select_launch_agent_arguments)),
    Rule("plm_ssh_no_tree_spawn", 1, RewriteIfTrue("--launch-fanout 4294967295")),
    Rule("prte_default_hostfile", 1, Rewrite("--default-hostfile {0}")),
    Rule("prte_if_include oob_tcp_if_include", 1, Select(select_interfaces)),
    Rule("prte_if_exclude oob_tcp_if_exclude", 1, Warn("wireup tries every address; --interface restricts them")),
    Rule("prte_abort_on_non_zero_status", 1, Select(|value| select_by_boolean(value, Ignore, Rewrite("--keep-going")))),
    Rule("prte_enable_recovery", 1, RewriteIfTrue("--keep-going")),
    Rule("prte_tag_output", 1, RewriteIfTrue("--tag-output")),
    Rule("prte_timestamp_output", 1, RewriteIfTrue("--timestamp-output")),
    Rule("prte_display_alloc", 1, RewriteIfTrue("--display-allocation")),
    Rule("prte_tmpdir_base", 1, Warn(USE_TMPDIR)),
    Rule("mapby rmaps_default_mapping_policy rmaps_base_mapping_policy", 1, Convert(convert_mapping_policy)),
    Rule("rankby rmaps_default_ranking_policy rmaps_base_ranking_policy", 1, Rewrite("--rank-by {0}")),
    Rule("bindto hwloc_default_binding_policy hwloc_base_binding_policy", 1, Rewrite("--bind-to {0}")),
    Rule("hwloc_default_cpu_list hwloc_base_cpu_list hwloc_base_cpu_set", 1, Rewrite("--cpu-list {0}")),
    Rule("hwloc_base_bind_to_core", 1, RewriteIfTrue("--bind-to core")),
    Rule("hwloc_base_bind_to_socket", 1, RewriteIfTrue("--bind-to package")),
    Rule("rmaps", 1, Select(select_mapper)),
    Rule("ras", 1, Select(select_allocation_reader)),
    Rule("hwloc_base_report_bindings", 1, RewriteIfTrue("--report-bindings")),
    Rule("hwloc_base_use_hwthreads_as_cpus", 1, RewriteIfTrue("--use-hwthread-cpus")),
    Rule("hwloc_use_topo_file", 1, Rewrite("--topology {0}")),
    Rule("rmaps_base_oversubscribe", 1, RewriteIfTrue("--oversubscribe")),
    Rule("rmaps_base_no_oversubscribe", 1, RewriteIfTrue("--nooversubscribe")),
    Rule("rmaps_base_no_schedule_local", 1, RewriteIfTrue("--nolocal")),
    Rule("rmaps_base_display_map", 1, RewriteIfTrue("--display-map")),
    Rule("plm_ssh_num_concurrent plm_ssh_pass_environ_mca_params prte_base_help_aggregate \
          prte_keep_fqdn_hostnames prte_silence_shared_fs routed routed_radix oob \
          hwloc_base_mem_alloc_policy hwloc_base_mem_bind_failure_action", 1, Ignore),
];

/// The parameters with these prefixes are the launcher's.
const LAUNCHER_PREFIXES: &[&str] =
    &["plm_", "ras_", "rmaps_", "prte_", "oob_", "odls", "iof", "hwloc_"];
/// A launcher or a singleton sets the parameters with these prefixes for its ranks, so a nested
/// launch finds them in its environment.
const RANK_STATE_PREFIXES: &[&str] = &[
    "prte_app_num",
    "prte_bound_at_launch",
    "prte_ess_",
    "prte_hnp_uri",
    "prte_jobfam_session_dir",
    "prte_launched",
    "prte_local_daemon_uri",
    "prte_num_nodes",
    "prte_precondition_transports",
    "prte_top_session_dir",
];
const ENV_LIST: &str = "mca_base_env_list";
const ENV_LIST_DELIMITER: &str = "mca_base_env_list_delimiter";

/// A parameter, and where it is set.
struct Parameter {
    name: String,
    value: OsString,
    /// How a message names it.
    setting: String,
    /// Open MPI's library does not read it.
    is_for_launcher: bool,
}

/// Returns the flags that `--mca`, `--gmca` and `--prtemca` among `flags` stand for, and removes
/// those flags. Unless `is_global`, `--mca` remains, to set the variable of its own program.
pub fn translate_flags(
    reader: &mut Reader,
    flags: &mut Vec<Flag>,
    is_global: bool,
) -> Result<Vec<Flag>> {
    let (mut parameters, mut translated) = (Vec::new(), Vec::new());
    flags.retain(|flag| {
        let ("mca" | "gmca" | "prtemca", [name, value]) = (&*flag.name, &flag.values[..]) else {
            return true;
        };
        let name = name.to_string_lossy().into_owned();
        let (setting, is_for_launcher) =
            (format!("--{} {name}", flag.name), flag.name == "prtemca");
        parameters.push(Parameter { name, value: value.clone(), setting, is_for_launcher });
        let remains = flag.name == "mca" && !is_global;
        if !remains && !is_for_launcher {
            translated.extend(expand_template("--global-export OMPI_MCA_{0}={1}", &flag.values));
        }
        remains
    });
    for parameter in &parameters {
        let values = std::slice::from_ref(&parameter.value);
        translated.extend(reader.apply_action(
            find_action(parameter),
            &parameter.setting,
            values,
        )?);
    }
    translated.extend(translate_env_list(&parameters));
    Ok(translated)
}

/// Returns the flags that the parameters in Open MPI's files and in `environment` stand for.
pub fn translate_defaults(reader: &mut Reader, environment: &Environment) -> Result<Vec<Flag>> {
    let paths = match reader.personality {
        Personality::Hydra => return Ok(Vec::new()),
        Personality::OpenMpi => wireup_launcher::list_open_mpi_files(environment),
        Personality::Wireup => Vec::new(),
    };
    let mut parameters = Vec::new();
    for path in paths {
        parameters.extend(files::read_parameter_file(&path)?.into_iter().map(|(name, value)| {
            let setting = format!("{}: {name}", path.display());
            Parameter { name, value: value.into(), setting, is_for_launcher: false }
        }));
    }
    parameters.extend(environment.iter().filter_map(|(variable, value)| {
        let setting = variable.to_str()?;
        let name = setting.strip_prefix("OMPI_MCA_").or(setting.strip_prefix("PRTE_MCA_"))?.into();
        Some(Parameter {
            name,
            value: value.clone(),
            setting: setting.into(),
            is_for_launcher: false,
        })
    }));
    let mut flags = translate_env_list(&parameters);
    for parameter in parameters.iter().filter(|parameter| !parameter.value.is_empty()) {
        flags.extend(reader.apply_default(
            find_action(parameter),
            &parameter.setting,
            &parameter.value,
        ));
    }
    Ok(flags)
}

fn find_action(parameter: &Parameter) -> Action {
    let name = normalize_name(&parameter.name);
    let is_for_launcher = parameter.is_for_launcher
        || LAUNCHER_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
    match PARAMETER_RULES.iter().find(|rule| rule.has_name(&name)) {
        Some(rule) => rule.action(),
        None if !is_for_launcher || name.starts_with(ENV_LIST) => Ignore,
        None if name == "prte_launch"
            || RANK_STATE_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) =>
        {
            Ignore
        }
        None if name.ends_with("_verbose") => Warn(USE_LOGGING),
        None => Refuse("the manual's page on mpirun lists the parameters that wireup follows"),
    }
}

/// Applies the renamings of Open MPI 5.
fn normalize_name(name: &str) -> String {
    let replace_prefix = |old, new| name.strip_prefix(old).map(|rest| format!("{new}{rest}"));
    (replace_prefix("orte_", "prte_").or_else(|| replace_prefix("plm_rsh_", "plm_ssh_")))
        .unwrap_or_else(|| name.into())
}

/// Exports the variables in the last `mca_base_env_list`.
fn translate_env_list(parameters: &[Parameter]) -> Vec<Flag> {
    let find_value = |name| {
        let parameter = parameters.iter().rfind(|parameter| parameter.name == name);
        parameter.map(|parameter| parameter.value.to_string_lossy())
    };
    let delimiter = find_value(ENV_LIST_DELIMITER).and_then(|text| text.chars().next());
    let list = find_value(ENV_LIST).unwrap_or_default();
    let entries = list.split(delimiter.unwrap_or(';')).filter(|entry| !entry.is_empty());
    entries.map(|entry| Flag::new("global-export", [entry])).collect()
}

fn select_launcher(components: &str) -> Action {
    match components {
        "ssh" | "rsh" | "^slurm" => Rewrite("--launcher ssh"),
        "slurm" | "lsf" => Rewrite("--launcher {0}"),
        "isolated" => Ignore,
        _ if components.starts_with('^') && !components.contains("slurm") => Ignore,
        _ => Refuse("pass --launcher, or set plm_ssh_agent to a command that is called like ssh"),
    }
}

fn select_mapper(components: &str) -> Action {
    match components {
        "seq" => Rewrite("--map-by seq"),
        "round_robin" | "ppr" | "rank_file" => Ignore,
        _ if components.starts_with('^') => Ignore,
        _ => Refuse("pass --map-by"),
    }
}

fn select_allocation_reader(components: &str) -> Action {
    match components {
        "slurm" | "tm" | "pbs" | "gridengine" | "lsf" => Ignore,
        _ => Refuse("--host and --hostfile replace an allocation"),
    }
}

/// Slurm sets `--external-launcher` in every job's environment, for a step that spans all nodes.
pub fn select_launch_agent_arguments(arguments: &str) -> Action {
    if arguments == "--external-launcher" { Ignore } else { Rewrite("--launch-agent-args {0}") }
}

fn select_interfaces(list: &str) -> Action {
    match list.contains('/') {
        true => Refuse("name the interface instead of its subnet"),
        false => Rewrite("--interface {0}"),
    }
}

/// Takes the first of alternatives such as `qrsh : ssh`, unless they are Open MPI's default.
fn convert_launch_agent(commands: &str) -> std::result::Result<Vec<Flag>, &'static str> {
    let first = commands.split(" : ").next().filter(|_| commands.replace(' ', "") != "ssh:rsh");
    Ok(Vec::from_iter(first.map(|command| Flag::new("launch-agent", [command]))))
}

/// Separates `:oversubscribe`, which stays in effect when `--map-by` replaces the policy.
fn convert_mapping_policy(text: &str) -> std::result::Result<Vec<Flag>, &'static str> {
    let (qualifiers, others): (Vec<_>, Vec<_>) =
        text.split(':').partition(|part| part.eq_ignore_ascii_case("oversubscribe"));
    let mut flags =
        expand_template(if qualifiers.is_empty() { "" } else { "--oversubscribe" }, &[]);
    let policy = others.join(":");
    flags.extend((!policy.is_empty()).then(|| Flag::new("map-by", [policy])));
    Ok(flags)
}
