//! Named deadlines.

use std::time::Instant;

/// Holds at most one deadline for each name.
pub struct Timers<Name>(Vec<(Instant, Name)>);

impl<Name: PartialEq> Timers<Name> {
    pub fn new() -> Self {
        Self(Vec::new())
    }

    /// Sets the timer `name`, replacing any earlier deadline.
    pub fn set(&mut self, name: Name, deadline: Instant) {
        self.cancel(&name);
        self.0.push((deadline, name));
    }

    pub fn cancel(&mut self, name: &Name) {
        self.0.retain(|(_, other)| other != name);
    }

    pub fn get_deadline(&self, name: &Name) -> Option<Instant> {
        self.0.iter().find(|(_, other)| other == name).map(|&(deadline, _)| deadline)
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.0.iter().map(|&(deadline, _)| deadline).min()
    }

    /// Removes and returns the earliest timer, if it has expired.
    pub fn pop_expired(&mut self, now: Instant) -> Option<Name> {
        let earliest = self.next_deadline().filter(|&deadline| deadline <= now)?;
        let index = self.0.iter().position(|&(deadline, _)| deadline == earliest)?;
        Some(self.0.remove(index).1)
    }
}
