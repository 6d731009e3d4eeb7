//! The poll tokens of the descriptors that [`Links`](crate::Links) owns.

use mio::Token;
use wireup_types::NodeId;

/// Lower tokens belong to the caller.
pub(crate) const FIRST_TOKEN: usize = 1 << (usize::BITS - 1);

#[derive(Clone, Copy)]
pub(crate) enum PollSource {
    Listener,
    Handshake(usize),
    Link(NodeId),
    /// Holds the slot of the port.
    CompletionChannel(usize),
    AsyncEvents,
    Workers,
}

impl PollSource {
    /// Returns `None` for a token that belongs to the caller.
    pub fn from_token(token: Token) -> Option<Self> {
        let code = token.0.checked_sub(FIRST_TOKEN)?;
        Some(match (code % 4, code / 4) {
            (0, _) => Self::Listener,
            (1, id) => Self::Handshake(id),
            (2, node) => Self::Link(NodeId(node as u32)),
            (_, 0) => Self::Workers,
            (_, 1) => Self::AsyncEvents,
            (_, index) => Self::CompletionChannel(index - 2),
        })
    }
}

impl From<PollSource> for Token {
    fn from(source: PollSource) -> Self {
        let (kind, index) = match source {
            PollSource::Listener => (0, 0),
            PollSource::Handshake(id) => (1, id),
            PollSource::Link(node) => (2, node.0 as usize),
            PollSource::Workers => (3, 0),
            PollSource::CompletionChannel(slot) => (3, slot + 2),
            PollSource::AsyncEvents => (3, 1),
        };
        Self(FIRST_TOKEN + index * 4 + kind)
    }
}
