//! The signals that the launcher handles.

use libc::{SIGALRM, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc::UnboundedSender,
};

use crate::{
    controller::{ControllerEvent, SignalAction},
    error::{ErrorContext, SystemError},
    inherited_state::is_ignored,
};

/// Converts signals to [`ControllerEvent::Signal`] from now on.
pub fn install_handlers(events: &UnboundedSender<ControllerEvent>) -> Result<(), SystemError> {
    let terminating =
        [SIGINT, SIGTERM, SIGHUP].map(|number| (number, SignalAction::Terminate(number)));
    let forwarded =
        [SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM].map(|number| (number, SignalAction::Forward(number)));
    let job_control = [(SIGTSTP, SignalAction::Suspend), (SIGCONT, SignalAction::Resume)];
    for (number, action) in terminating.into_iter().chain(forwarded).chain(job_control) {
        // nohup starts its command with SIGHUP ignored.
        if number == SIGHUP && is_ignored(number) {
            continue;
        }
        let mut signals = signal(SignalKind::from_raw(number)).context("handle signals")?;
        let events = events.clone();
        tokio::task::spawn_local(async move {
            while signals.recv().await.is_some()
                && events.send(ControllerEvent::Signal(action)).is_ok()
            {}
        });
    }
    Ok(())
}
