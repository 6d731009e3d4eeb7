//! The agent process: an event loop that connects the [agent core](wireup_agent_core) to its host,
//! its ranks and the other agents.
//!
//! The agent is one thread around one poll set. All protocol logic is in the core.
//!
//! | Module | Responsibility |
//! |---|---|
//! | `event_loop` | Passes events to the core, and performs its outputs. |
//! | `host` | The socket to the host. |
//! | `listener` | The socket on which ranks connect. |
//! | `channels`, `backlog` | The shared-memory pipes to the ranks. |
//! | `pmi` | The sockets of the ranks that use PMI-1 or PMI-2. |
//! | `overlay` | The links to other agents and to the failure detector. |
//! | `discovery` | Discovers the node's topology. |
//! | `cleanup` | Removes the paths that ranks have registered. |
//! | `background_task` | Runs the last two on threads of their own. |
//! | `scheduling` | Decides whether to poll, yield or sleep while there is no work. |
//! | `allocator` | Reports an allocation failure to the host. |

mod allocator;
mod background_task;
mod backlog;
mod channels;
mod cleanup;
mod discovery;
mod error;
mod event_loop;
mod host;
mod listener;
mod overlay;
mod pmi;
mod scheduling;
mod source;

use std::process::ExitCode;

pub use allocator::ReportAndExit;
use wireup_protocol::host::AgentEvent;

use crate::{event_loop::EventLoop, host::HostConnection};

/// Serves the host on standard input, as [`wireup_protocol::host`] describes, until the host closes
/// the connection.
pub fn run() -> ExitCode {
    let mut host = match HostConnection::from_stdin() {
        Ok(host) => host,
        Err(error) => {
            eprintln!("wireup: an agent is started by `wireup run`, not by hand ({error})");
            return ExitCode::FAILURE;
        }
    };
    allocator::prepare_report();
    wireup_sys::reset_oom_exemption();
    match host.receive_config().and_then(|config| EventLoop::new(&config, &mut host)?.run()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            host.send_log_lines();
            host.send(&AgentEvent::Fatal(error.to_string()));
            host.flush_blocking();
            ExitCode::FAILURE
        }
    }
}
