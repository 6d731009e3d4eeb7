//! Builds the command that starts `wireup node` on a host.

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    num::NonZeroU16,
    os::unix::ffi::{OsStrExt, OsStringExt},
    process::Command,
};

use serde::{Deserialize, Serialize};

use crate::{environment, error::SystemError, process::find_executable};

/// The subcommand that makes the `wireup` executable a node of a job.
pub const NODE_SUBCOMMAND: &str = "node";

/// The subcommand that each task of the launcher's Slurm step runs.
pub const STEP_SUBCOMMAND: &str = "step-task";

/// ssh runs outside the terminal's foreground process group, so it must not prompt. The options
/// also disable the user's settings for interactive logins: a remote command, port forwarding, and
/// acting as the control master of other sessions, which would end with this one.
const SSH_COMMAND: &str = "ssh -T -x -o BatchMode=yes -o ConnectTimeout=30 -o ServerAliveInterval=30 \
    -o RemoteCommand=none -o ClearAllForwardings=yes -o ControlMaster=no";

/// One task on each node with all of the job's resources there. A lost task or node ends no other.
const SRUN_COMMAND: &str = "srun --ntasks-per-node=1 --overlap --whole --no-kill --wait=0 \
    --kill-on-bad-exit=0 --cpu-bind=none --mpi=none --export=ALL --unbuffered --quiet --job-name=wireup";

/// How processes are started on other machines. Each has the `wireup` executable at the same path.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LaunchAgent {
    /// The command.
    pub kind: LaunchAgentKind,
    /// The user's options for the command.
    pub arguments: Vec<String>,
    /// The ssh port of each login that has one.
    pub ports: BTreeMap<String, NonZeroU16>,
}

/// The command of a [`LaunchAgent`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum LaunchAgentKind {
    /// Through ssh.
    #[default]
    Ssh,
    /// Through this command and its arguments, which is called like ssh: with a host, and a command
    /// line for that host's shell.
    Custom(Vec<String>),
    /// Through this command of Grid Engine or LSF, which is called like ssh but takes no port.
    Scheduler(Vec<String>),
    /// As one step of the enclosing Slurm job.
    Srun,
}

impl LaunchAgent {
    /// Returns whether only the launcher may start hosts. A scheduler has its own launch tree.
    pub(crate) fn is_scheduler(&self) -> bool {
        matches!(self.kind, LaunchAgentKind::Srun | LaunchAgentKind::Scheduler(_))
    }

    /// Lists the command and its arguments, up to and including `login`.
    fn list_words(&self, login: &str) -> Vec<OsString> {
        let (mut words, options_index): (Vec<OsString>, _) = match &self.kind {
            // ssh uses the first value of an option, so the user's options precede wireup's.
            LaunchAgentKind::Ssh => (SSH_COMMAND.split_whitespace().map(Into::into).collect(), 1),
            LaunchAgentKind::Srun => (SRUN_COMMAND.split_whitespace().map(Into::into).collect(), 1),
            LaunchAgentKind::Custom(words) | LaunchAgentKind::Scheduler(words) => {
                (words.iter().map(Into::into).collect(), words.len())
            }
        };
        words.splice(options_index..options_index, self.arguments.iter().map(Into::into));
        if let Some(port) = self.ports.get(login).filter(|_| !self.is_scheduler()) {
            words.extend(["-p".into(), port.to_string().into()]);
        }
        if self.kind == LaunchAgentKind::Srun {
            let count = login.split(',').count();
            words.extend(has_external_launcher().then(|| "--external-launcher".into()));
            words.extend([format!("--nodes={count}"), format!("--ntasks={count}")].map(Into::into));
            words.push("--nodelist".into());
        }
        words.push(login.into());
        words
    }

    /// Builds the command that starts a node on the host `login`, or on this machine if `None`.
    pub(crate) fn build_command(&self, login: Option<&str>) -> Result<Command, SystemError> {
        self.build_subcommand(login, NODE_SUBCOMMAND)
    }

    /// Builds the command that starts one Slurm step with a task on each of `logins`.
    pub(crate) fn build_step_command(&self, logins: &[&str]) -> Result<Command, SystemError> {
        self.build_subcommand(Some(&logins.join(",")), STEP_SUBCOMMAND)
    }

    /// Builds the command that runs `wireup SUBCOMMAND` on the host `login`, or on this machine.
    pub(crate) fn build_subcommand(
        &self,
        login: Option<&str>,
        subcommand: &str,
    ) -> Result<Command, SystemError> {
        let executable = find_executable()?;
        let mut argv = login.map_or_else(Vec::new, |login| self.list_words(login));
        let is_slurm_step = login.is_some() && self.kind == LaunchAgentKind::Srun;
        if login.is_none() || is_slurm_step {
            argv.extend([executable.into(), subcommand.into()]);
        } else {
            let words =
                [&b"exec"[..], &escape_for_shell(executable.as_os_str()), subcommand.as_bytes()];
            argv.push(OsString::from_vec(words.join(&b' ')));
        }
        let mut command = Command::new(&argv[0]);
        command.args(&argv[1..]);
        if is_slurm_step {
            environment::get_srun_options()
                .iter()
                .for_each(|(name, _)| _ = command.env_remove(name));
        }
        Ok(command)
    }
}

/// Whether srun is of Slurm 23.11 or later, and so can start a step that reserves no resources.
fn has_external_launcher() -> bool {
    static RESULT: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
        let output = Command::new("srun").arg("--version").output();
        let text = output.map(|output| output.stdout).unwrap_or_default();
        let text = String::from_utf8_lossy(&text);
        let numbers = text.split([' ', '.']).filter_map(|word| word.parse::<u32>().ok());
        numbers.take(2).ge([23, 11])
    });
    *RESULT
}

/// Escapes `word` for sh, csh and fish. Quotes are not enough, because csh expands a `!` inside them.
fn escape_for_shell(word: &OsStr) -> Vec<u8> {
    let escape = |&byte: &u8| match byte {
        b'\n' => b"'\n'".to_vec(),
        _ if byte.is_ascii_alphanumeric() || !byte.is_ascii() || b"/._-".contains(&byte) => {
            vec![byte]
        }
        _ => vec![b'\\', byte],
    };
    word.as_bytes().iter().flat_map(escape).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escape_for_shell_preserves_the_word_in_each_login_shell() {
        let word: String = (' '..='~').chain(['\t', 'é']).collect();
        let line = [&b"exec /usr/bin/printf %s "[..], &escape_for_shell(word.as_ref())].concat();
        let home = tempfile::tempdir().unwrap();
        for shell in ["sh", "bash", "tcsh", "fish"] {
            let mut command = Command::new(shell);
            let command = command.env("HOME", home.path()).arg("-c").arg(OsStr::from_bytes(&line));
            assert_eq!(command.output().expect(shell).stdout, word.as_bytes(), "{shell}");
        }
    }
}
