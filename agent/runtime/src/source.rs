//! The descriptors that the agent adds to the poll set of its links.

use std::{
    io,
    os::fd::{AsRawFd, OwnedFd},
};

use mio::{Interest, Registry, Token, unix::SourceFd};
use rustix::event::{EventfdFlags, eventfd};
use wireup_agent_core::ClientId;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Source {
    Host,
    Listener,
    /// Any eventfd from [`create_doorbell`].
    Doorbell,
    /// The connection with this ID at the listener.
    Connection(usize),
    /// The PMI socket of this rank.
    Pmi(ClientId),
}

impl From<Source> for Token {
    fn from(source: Source) -> Self {
        Self(match source {
            Source::Host => 0,
            Source::Listener => 1,
            Source::Doorbell => 2,
            Source::Connection(id) => 4 + 2 * id,
            Source::Pmi(client) => 3 + 2 * usize::from(client),
        })
    }
}

impl From<Token> for Source {
    fn from(token: Token) -> Self {
        match token.0 {
            0 => Self::Host,
            1 => Self::Listener,
            2 => Self::Doorbell,
            number if number.is_multiple_of(2) => Self::Connection((number - 4) / 2),
            number => Self::Pmi(ClientId(((number - 3) / 2) as u32)),
        }
    }
}

/// Creates an eventfd that wakes the agent.
///
/// Each write is an edge for the poll set for as long as any process has the descriptor open, so the
/// agent need neither keep nor read it. Each rank has its own, because a holder can saturate it.
pub(crate) fn create_doorbell(registry: &Registry) -> io::Result<OwnedFd> {
    let doorbell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
    let source = &mut SourceFd(&doorbell.as_raw_fd());
    registry.register(source, Source::Doorbell.into(), Interest::READABLE)?;
    Ok(doorbell)
}
