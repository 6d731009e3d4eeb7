//! Simulates a whole job: real agents, the real failure detector, and modelled ranks.
//!
//! | Module | Responsibility |
//! |---|---|
//! | `scenario`, `random` | Generates the job's layout and faults from a seed. |
//! | `script` | Generates the PMIx calls that the ranks make. |
//! | `rank` | Makes a rank's calls, as the client library would. |
//! | `simulation` | Drives the agents, and plays their hosts and the launcher. |
//! | `network`, `queue` | Ordered links with delay and partitions; the virtual clock. |
//! | `invariants` | Checks what the ranks observe. |

mod invariants;
mod network;
mod queue;
mod random;
mod rank;
mod scenario;
mod script;
mod simulation;

pub use scenario::Scenario;
pub use simulation::RunReport;

/// Runs `scenario` until all ranks have exited. An error describes the first violated invariant.
pub fn run_scenario(scenario: &Scenario) -> Result<RunReport, String> {
    simulation::Simulation::new(scenario)?.run()
}
