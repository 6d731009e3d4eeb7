//! The messages by which both ends of a connection prove that they hold the job's secret.
//!
//! The initiator sends a [`HandshakeMessage`] as its request, the listener responds with its own,
//! and the initiator finishes with a proof. Each tag covers everything before it, so the last two
//! depend on both node ids and on a nonce that their receiver has just generated.

use std::io;

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, LE, U16, U32};

use wireup_types::{NodeId, Secret};

const MAGIC: [u8; 6] = *b"wireup";
const VERSION: u16 = 3;

pub(super) type Tag = [u8; 32];

/// The prefix of a handshake message, whose layout is the same in every version.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Preamble {
    magic: [u8; 6],
    version: U16<LE>,
}

impl Preamble {
    pub const LOCAL: Self = Self { magic: MAGIC, version: U16::new(VERSION) };

    /// Rejects a message as soon as the `received` prefix shows a wrong magic number or version. A
    /// version mismatch gives [`io::ErrorKind::Unsupported`].
    pub fn check(received: &[u8]) -> io::Result<()> {
        match Self::read_from_prefix(received) {
            Ok((Self { magic, .. }, _)) if magic != MAGIC => {
                Err(io::Error::other("the peer does not use the wireup protocol"))
            }
            Ok((Self { version, .. }, _)) if version != VERSION => Err(io::Error::new(
                io::ErrorKind::Unsupported,
                format!(
                    "the peer uses wire version {version} and this node uses version {VERSION}; \
                     install the same wireup on every host"
                ),
            )),
            _ => Ok(()),
        }
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct HandshakeMessage {
    preamble: Preamble,
    from: U32<LE>,
    to: U32<LE>,
    epoch: U32<LE>,
    nonce: [u8; 16],
    tag: Tag,
}

impl HandshakeMessage {
    /// Creates the initiator's first message.
    pub fn new_request(secret: &Secret, from: NodeId, to: NodeId, epoch: u32) -> io::Result<Self> {
        Self::new_signed(secret, from, to, epoch, None)
    }

    /// Creates the listener's response to this request.
    pub fn create_response(&self, secret: &Secret) -> io::Result<Self> {
        Self::new_signed(secret, self.receiver(), self.sender(), self.epoch(), Some(self))
    }

    /// Computes the initiator's reply to this response.
    pub fn compute_proof(&self, secret: &Secret) -> blake3::Hash {
        sign(secret, b'P', &[self.as_bytes()])
    }

    /// Verifies a request addressed to `me`, or the response to `request` if that is given.
    pub fn verify(&self, secret: &Secret, me: NodeId, request: Option<&Self>) -> io::Result<()> {
        // `Hash` compares in constant time.
        if self.expected_tag(secret, request) == self.tag && self.receiver() == me {
            return Ok(());
        }
        Err(io::Error::other(
            "authentication failed: the peer is not the expected node of this job",
        ))
    }

    pub fn sender(&self) -> NodeId {
        NodeId(self.from.get())
    }

    pub fn receiver(&self) -> NodeId {
        NodeId(self.to.get())
    }

    pub fn epoch(&self) -> u32 {
        self.epoch.get()
    }

    fn new_signed(
        secret: &Secret,
        from: NodeId,
        to: NodeId,
        epoch: u32,
        request: Option<&Self>,
    ) -> io::Result<Self> {
        let mut message = Self {
            preamble: Preamble::LOCAL,
            from: from.0.into(),
            to: to.0.into(),
            epoch: epoch.into(),
            ..Self::new_zeroed()
        };
        rustix::rand::getrandom(&mut message.nonce, rustix::rand::GetRandomFlags::empty())?;
        message.tag = message.expected_tag(secret, request).into();
        Ok(message)
    }

    fn expected_tag(&self, secret: &Secret, request: Option<&Self>) -> blake3::Hash {
        let body = &self.as_bytes()[..std::mem::offset_of!(Self, tag)];
        match request {
            None => sign(secret, b'C', &[body]),
            Some(request) => sign(secret, b'A', &[request.as_bytes(), body]),
        }
    }
}

/// `step` keeps a tag from being reflected as another step's.
fn sign(secret: &Secret, step: u8, parts: &[&[u8]]) -> blake3::Hash {
    let mut hasher = blake3::Hasher::new_keyed(secret.as_bytes());
    hasher.update(&[step]);
    parts.iter().fold(&mut hasher, |hasher, part| hasher.update(part)).finalize()
}
