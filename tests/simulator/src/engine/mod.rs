//! Simulates the collective engine alone.
//!
//! A [`Scenario`] says what each node does and when it crashes, and a [`Simulation`] runs it until no
//! event is left.

mod invariants;
mod scenario;
mod simulation;

pub use scenario::{Call, Network, Operation, Scenario};
pub use simulation::{CpuCosts, RunReport, Simulation};

/// Runs `scenario`, and checks the invariants. An error describes the first violation.
pub fn run_scenario(scenario: &Scenario) -> Result<RunReport, String> {
    let report = Simulation::new(scenario).run()?;
    invariants::check_all(scenario, &report)?;
    Ok(report)
}
