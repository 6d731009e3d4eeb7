//! The shell completions and the manual page, both generated from the flag definitions.

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use clap::{Args, CommandFactory, ValueHint};
use clap_complete::Shell;
use wireup_launcher::ErrorContext;

use crate::{Cli, CliResult};

/// Print the completions for a shell
#[derive(Args)]
#[command(after_help = "Example:\n  source <(wireup completions bash)")]
pub struct Completions {
    shell: Shell,
}

impl Completions {
    pub fn run(self) -> CliResult {
        // The generator panics if it cannot write.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Cli::command(), "wireup", &mut script);
        io::stdout().write_all(&script)?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Write the manual pages
#[derive(Args)]
#[command(after_help = "Example:\n  wireup man ~/.local/share/man/man1 && man wireup-run")]
pub struct Man {
    /// The output directory for wireup.1, wireup-run.1 and the other pages
    #[arg(value_hint = ValueHint::DirPath)]
    directory: PathBuf,
}

impl Man {
    pub fn run(self) -> CliResult {
        std::fs::create_dir_all(&self.directory)
            .and_then(|()| clap_mangen::generate_to(Cli::command(), &self.directory))
            .context(format_args!("write to {}", self.directory.display()))?;
        Ok(ExitCode::SUCCESS)
    }
}
