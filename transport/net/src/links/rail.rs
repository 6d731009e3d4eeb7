//! The rails of one link, each an RDMA channel between one port of each node, and striping.
//!
//! Messages use the primary rail. Zero-copy writes go to each rail in turn, and each is followed by
//! its notification on the same rail, so the peer sees the data first. The peer's `reassembler`
//! restores the order of the frames.

use std::{
    io::{self, IoSlice},
    mem,
    time::{Duration, Instant},
};

use foldhash::HashMap;

use super::{
    byte_stream::{ByteStream, StreamState},
    rdma::Registrations,
    retransmit_queue::RemoteWrite,
    session::Session,
};
use crate::verbs::{FailureStage, PortPair, RdmaChannel, Registration};
use wireup_types::{RegionId, RemoteMemory, TrafficCounters};

/// A queue pair that fails within this time has failed early.
const EARLY_FAILURE_WINDOW: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// The peer's endpoint is not known yet.
    Offered,
    /// A worker is connecting the queue pair.
    Connecting,
    /// The probe is posted once the peer is ready too.
    Connected,
    Up {
        since: Instant,
    },
}

pub(super) struct Rail {
    pub id: u32,
    pub ports: PortPair,
    pub channel: RdmaChannel,
    pub stream_state: StreamState,
    pub stage: Stage,
    pub is_peer_ready: bool,
    /// Set between a failure and its recovery.
    pub failure: Option<io::Error>,
}

impl Rail {
    pub fn is_up(&self) -> bool {
        matches!(self.stage, Stage::Up { .. })
    }

    pub fn get_failure_stage(&self) -> FailureStage {
        match self.stage {
            Stage::Offered | Stage::Connecting => FailureStage::Connect,
            Stage::Connected => FailureStage::Probe,
            Stage::Up { since } => {
                FailureStage::Established { is_early: since.elapsed() < EARLY_FAILURE_WINDOW }
            }
        }
    }

    /// Runs `operation` unless the rail has failed, and records an error as its failure.
    pub fn try_run<T>(&mut self, operation: impl FnOnce(&mut Self) -> io::Result<T>) -> Option<T> {
        if self.failure.is_some() {
            return None;
        }
        operation(self).map_err(|cause| self.failure = Some(cause)).ok()
    }

    /// Writes the bytes that must precede any others, and returns whether none is left.
    pub fn drain_unsent(&mut self, traffic: &mut TrafficCounters) -> io::Result<bool> {
        let unsent = &mut self.stream_state.unsent;
        if !unsent.is_empty() {
            let written = self.channel.write(&[IoSlice::new(unsent)], traffic)?;
            unsent.drain(..written);
        }
        Ok(unsent.is_empty())
    }

    /// Returns the keys for `write` if both of its buffers are registered on this rail's ports.
    fn find_keys<'a>(
        &self,
        write: &RemoteWrite,
        registrations: &'a HashMap<RegionId, Registrations>,
    ) -> Option<(&'a Registration, RemoteMemory)> {
        let target = write.target.filter(|_| self.is_up())?.get(self.ports.remote.get_slot())?;
        let source = registrations.get(&write.source)?[self.ports.local.get_slot()].as_ref()?;
        Some((source, target))
    }
}

/// The byte stream of the primary rail, which stripes zero-copy writes over all rails.
pub(super) struct StripedStream<'a> {
    pub rails: &'a mut [Rail],
    pub primary_index: usize,
    /// The index of the rail to try first for the next zero-copy write.
    pub next_index: &'a mut usize,
    pub registrations: &'a HashMap<RegionId, Registrations>,
    pub traffic: &'a mut TrafficCounters,
}

impl StripedStream<'_> {
    /// An error is recorded in the rail that caused it.
    pub fn transmit(mut self, session: &mut Session) {
        let mut stream_state = mem::take(&mut self.rails[self.primary_index].stream_state);
        let result = session.transmit(&mut self, &mut stream_state);
        let primary = &mut self.rails[self.primary_index];
        primary.stream_state = stream_state;
        primary.try_run(|_| result);
    }
}

impl ByteStream for StripedStream<'_> {
    fn write(&mut self, slices: &[IoSlice]) -> io::Result<usize> {
        self.rails[self.primary_index].channel.write(slices, self.traffic)
    }

    fn can_write_remote(&self, write: &RemoteWrite) -> bool {
        self.rails.iter().any(|rail| rail.find_keys(write, self.registrations).is_some())
    }

    fn write_remote(
        &mut self,
        write: &RemoteWrite,
        notification: &[u8],
        unsent: &mut Vec<u8>,
    ) -> bool {
        let count = self.rails.len();
        for index in (*self.next_index..).take(count).map(|index| index % count) {
            let rail = &mut self.rails[index];
            let Some((source, target)) = rail.find_keys(write, self.registrations) else {
                continue;
            };
            let is_posted = rail.try_run(|rail| {
                Ok(rail.drain_unsent(self.traffic)?
                    && rail.channel.write_remote((write.bytes(), source), target, self.traffic)?)
            });
            if is_posted != Some(true) {
                continue;
            }
            if index == self.primary_index {
                unsent.extend_from_slice(notification);
            } else {
                rail.stream_state.unsent.extend_from_slice(notification);
                rail.try_run(|rail| rail.drain_unsent(self.traffic));
            }
            *self.next_index = index + 1;
            return true;
        }
        false
    }
}
