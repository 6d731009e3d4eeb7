//! The environment variables of other launchers that stand for flags.

use std::ffi::OsStr;

use super::{
    Environment,
    foreign_flags::{TIMEOUT, USE_NUMACTL},
    parameters::select_launch_agent_arguments,
    reader::{Reader, split_assignment},
    rule::{Action::*, Flag, Rule},
};
use crate::personality::Personality;

pub const COMMON_VARIABLES: &[Rule] = &[Rule("MPIEXEC_TIMEOUT", 1, TIMEOUT)];

#[rustfmt::skip]
pub const HYDRA_VARIABLES: &[Rule] = &[
    Rule("I_MPI_JOB_TIMEOUT I_MPI_MPIEXEC_TIMEOUT", 1, TIMEOUT),
    Rule("I_MPI_HYDRA_HOST_FILE HYDRA_HOST_FILE", 1, Rewrite("--default-hostfile {0}")),
    Rule("I_MPI_HYDRA_BOOTSTRAP HYDRA_BOOTSTRAP HYDRA_LAUNCHER", 1, Rewrite("--launcher {0}")),
    Rule("I_MPI_HYDRA_BOOTSTRAP_EXEC HYDRA_BOOTSTRAP_EXEC HYDRA_LAUNCHER_EXEC", 1, Rewrite("--launch-agent {0}")),
    Rule("I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS HYDRA_LAUNCHER_EXTRA_ARGS", 1, Select(select_launch_agent_arguments)),
    Rule("I_MPI_HYDRA_IFACE HYDRA_IFACE", 1, Rewrite("--interface {0}")),
    Rule("MPIEXEC_PORTRANGE MPIEXEC_PORT_RANGE", 1, Rewrite("--port-range {0}")),
    Rule("I_MPI_PERHOST", 1, Select(|value| match value.parse::<u32>() {
        Ok(_) => Rewrite("--ranks-per-node {0}"),
        Err(_) => Refuse("give a number of ranks"),
    })),
    Rule("HYDRA_ENV", 1, Select(|value| if value == "none" { Rewrite("--genvnone") } else { Ignore })),
    Rule("HYDRA_BINDING", 1, Rewrite("--bind-to {0}")),
    Rule("HYDRA_MAPPING", 1, Rewrite("--map-by {0}")),
    Rule("HYDRA_MEMBIND", 1, Refuse(USE_NUMACTL)),
    Rule("HYDRA_CONFIG_FILE", 1, Refuse("pass -configfile")),
    Rule("I_MPI_PIN_DOMAIN I_MPI_PIN_PROCESSOR_LIST I_MPI_PIN_ORDER", 1, Refuse("pass -bind-to and -map-by")),
];

/// Intel MPI's launcher is called `mpirun` too, and its scripts would lose these settings silently.
#[rustfmt::skip]
const OPEN_MPI_VARIABLES: &[Rule] = &[
    Rule("I_MPI_JOB_TIMEOUT I_MPI_PERHOST I_MPI_PIN_DOMAIN I_MPI_PIN_PROCESSOR_LIST", 1, Warn("call wireup as mpiexec.hydra for Intel MPI")),
];

/// Returns the flags that the variables in `environment`, and those that `flags` export, stand for.
pub fn translate_variables(
    reader: &mut Reader,
    environment: &Environment,
    flags: &[Flag],
) -> Vec<Flag> {
    let own_rules = match reader.personality {
        Personality::Wireup => &[],
        Personality::OpenMpi => OPEN_MPI_VARIABLES,
        Personality::Hydra => HYDRA_VARIABLES,
    };
    // Intel MPI's launcher reads its variables from `-genv` and `-env` too.
    let find_export = |name: &str| {
        let exports =
            flags.iter().filter(|flag| name.starts_with("I_MPI_") && flag.name.ends_with("export"));
        exports.map(|flag| split_assignment(&flag.values[0])).rfind(|&(other, _)| other == name)?.1
    };
    let mut translated = Vec::new();
    for rule in own_rules.iter().chain(COMMON_VARIABLES) {
        for name in rule.iter_names() {
            let value = find_export(name).or_else(|| Some(environment.get(OsStr::new(name))?));
            if let Some(value) = value.filter(|value| !value.is_empty()) {
                translated.extend(reader.apply_default(rule.action(), name, value));
            }
        }
    }
    translated
}
