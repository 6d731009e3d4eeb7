//! Removes the paths that ranks have registered. A large tree or a slow file system can take minutes.

use std::{collections::VecDeque, sync::Arc};

use mio::Registry;
use wireup_protocol::host::AgentEvent;
use wireup_types::CleanupEntry;

use crate::{background_task::BackgroundTask, host::HostConnection};

/// Orders removals and the events for the host. An event waits for all earlier removals, because the
/// host may end the agent as soon as it learns that a rank has exited.
#[derive(Default)]
pub(crate) struct CleanupQueue {
    task: Option<BackgroundTask<()>>,
    /// Empty while there is no task.
    delayed: VecDeque<Step>,
}

enum Step {
    Remove(Vec<CleanupEntry>),
    Send(AgentEvent),
}

impl CleanupQueue {
    pub fn remove_paths(&mut self, registry: &Registry, entries: Vec<CleanupEntry>) {
        if self.task.is_some() {
            return self.delayed.push_back(Step::Remove(entries));
        }
        // MPICH usually removes its shared-memory files itself. A lookup in that file system cannot
        // block, and takes less time than starting a thread.
        let is_missing = |entry: &CleanupEntry| {
            entry.path.strip_prefix(b"/dev/shm/").is_some_and(|name| !name.contains(&b'/'))
                && rustix::fs::lstat(entry.path.as_slice()).is_err()
        };
        if entries.iter().all(is_missing) {
            return;
        }
        let entries = Arc::new(entries);
        let thread_entries = entries.clone();
        match BackgroundTask::spawn("cleanup", registry, move || remove_all(&thread_entries)) {
            Ok(task) => self.task = Some(task),
            Err(_no_thread) => remove_all(&entries),
        }
    }

    pub fn send_event(&mut self, host: &mut HostConnection, event: AgentEvent) {
        match event {
            AgentEvent::Pong | AgentEvent::LeaseValid(_) | AgentEvent::Notice(_) => {
                host.send(&event)
            }
            _ if self.task.is_some() => self.delayed.push_back(Step::Send(event)),
            _ => host.send(&event),
        }
    }

    /// Continues with the delayed steps, if the task has finished.
    pub fn poll(&mut self, registry: &Registry, host: &mut HostConnection) {
        self.task.take_if(|task| task.poll().is_some());
        while self.task.is_none()
            && let Some(step) = self.delayed.pop_front()
        {
            match step {
                Step::Remove(entries) => self.remove_paths(registry, entries),
                Step::Send(event) => host.send(&event),
            }
        }
    }

    /// Performs all remaining steps on this thread, and then removes `entries`.
    pub fn finish(&mut self, host: &mut HostConnection, entries: &[CleanupEntry]) {
        self.task.take().into_iter().for_each(BackgroundTask::join);
        for step in self.delayed.drain(..) {
            match step {
                Step::Remove(entries) => remove_all(&entries),
                Step::Send(event) => host.send(&event),
            }
        }
        remove_all(entries);
    }
}

fn remove_all(entries: &[CleanupEntry]) {
    entries.iter().for_each(wireup_sys::remove_path);
}
