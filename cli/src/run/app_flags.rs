//! The flags of one program of a job.

use std::{
    ffi::{OsStr, OsString},
    mem,
    path::PathBuf,
};

use clap::{Args, ValueHint};
use wireup_launcher::AppContext;

use super::exports::{Exports, InvalidExport, ListEnd};

#[derive(Args)]
#[command(about = None, long_about = None)]
pub struct AppArgs {
    /// Export this variable to the ranks, with the given value or else the launcher's; PREFIX*
    /// exports every variable whose name starts with PREFIX
    #[arg(short = 'x', long, value_name = "VAR[=VALUE]")]
    export: Vec<OsString>,

    /// Add VALUE to the start of a colon-separated variable; VAR[;] selects another separator
    #[arg(long, num_args = 2, value_names = ["VAR", "VALUE"], allow_hyphen_values = true)]
    prepend_env: Vec<OsString>,

    /// Like --prepend-env, at the end of the variable
    #[arg(long, num_args = 2, value_names = ["VAR", "VALUE"], allow_hyphen_values = true)]
    append_env: Vec<OsString>,

    /// Like --genvnone, if every program has it
    #[arg(long, hide = true)]
    pub envnone: bool,

    /// Set a parameter of Open MPI, as -x OMPI_MCA_NAME=VALUE does, or of its launcher
    #[arg(long, num_args = 2, value_names = ["NAME", "VALUE"], allow_hyphen_values = true)]
    mca: Vec<OsString>,

    /// Add DIR/bin to the start of the ranks' PATH, and DIR/lib to that of LD_LIBRARY_PATH
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    prefix: Option<PathBuf>,

    /// Search these colon-separated directories for the program, before those of PATH
    #[arg(long, value_name = "DIRS", value_hint = ValueHint::DirPath)]
    path: Option<OsString>,

    /// The working directory of the ranks [default: the current directory]
    #[arg(long, alias = "wd", value_name = "DIR", value_hint = ValueHint::DirPath)]
    wdir: Option<PathBuf>,

    /// Make this program's ranks a process set, as MPI sessions and PMIx queries see it
    #[arg(long, value_name = "NAME")]
    pset: Option<String>,

    /// The program and its arguments; a lone ":" starts another program, with its own -n, --host,
    /// --hostfile, -x and --wdir
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    #[arg(value_hint = ValueHint::CommandWithArguments)]
    argv: Vec<OsString>,
}

impl AppArgs {
    /// Builds the program, with the variables and directories of `defaults`.
    pub fn into_app(
        self,
        defaults: &AppContext,
        exports: &mut Exports,
    ) -> Result<AppContext, InvalidExport> {
        exports.variables.clone_from(&defaults.exports);
        for [name, value] in self.mca.as_chunks().0 {
            exports
                .variables
                .push((OsString::from_iter([OsStr::new("OMPI_MCA_"), name]), value.clone()));
        }
        self.export.iter().try_for_each(|word| exports.add_export(word))?;
        if let Some(prefix) = &self.prefix {
            for (name, directory) in [("PATH", "bin"), ("LD_LIBRARY_PATH", "lib")] {
                exports.extend_list(name.as_ref(), prefix.join(directory).as_ref(), ListEnd::Front);
            }
        }
        for (words, end) in [(&self.prepend_env, ListEnd::Front), (&self.append_env, ListEnd::Back)]
        {
            words
                .as_chunks()
                .0
                .iter()
                .for_each(|[name, item]| exports.extend_list(name, item, end));
        }
        Ok(AppContext {
            argv: self.argv,
            exports: mem::take(&mut exports.variables),
            process_set: self.pset,
            directory: self.wdir.or(defaults.directory.clone()),
            search_path: self.path.or(defaults.search_path.clone()),
        })
    }
}
