//! Which launcher's command line and defaults apply.

use std::{ffi::OsStr, path::Path};

/// The launcher that the executable stands in for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Personality {
    /// `wireup run`.
    Wireup,
    /// Open MPI 5's `mpirun`.
    OpenMpi,
    /// MPICH's `mpiexec.hydra`.
    Hydra,
}

impl Personality {
    /// Returns the name and the personality of a link or a subcommand called `path`.
    pub fn from_program(path: &OsStr) -> Option<(&'static str, Self)> {
        let file_name = Path::new(path).file_name()?;
        [("mpirun", Self::OpenMpi), ("mpiexec", Self::OpenMpi), ("mpiexec.hydra", Self::Hydra)]
            .into_iter()
            .find(|&(name, _)| name == file_name)
    }

    /// Returns the value of `--mapping-defaults` that selects this launcher's defaults.
    pub fn get_name(self) -> &'static str {
        match self {
            Self::Wireup => "wireup",
            Self::OpenMpi => "openmpi",
            Self::Hydra => "hydra",
        }
    }

    /// Returns what `--version` prints after the command's name. Scripts search it for `Open MPI`
    /// or `HYDRA` to choose their flags.
    pub fn get_version_text(self) -> &'static str {
        macro_rules! format_version {
            ($launcher:literal) => {
                concat!("(wireup) ", env!("CARGO_PKG_VERSION"), ", compatible with ", $launcher)
            };
        }
        match self {
            Self::Wireup => env!("CARGO_PKG_VERSION"),
            Self::OpenMpi => format_version!("Open MPI 5.0"),
            Self::Hydra => format_version!("HYDRA 5.0 of MPICH"),
        }
    }
}
