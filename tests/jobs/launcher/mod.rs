//! `wireup run` with ranks that do not call PMIx, and the smaller subcommands.

mod adoption;
mod cleanup;
mod environment;
mod failures;
mod host_identity;
mod iof;
mod logging;
mod manual;
mod mapping;
mod mpirun;
mod placement;
mod remote;
mod resource_exhaustion;
mod signals;
