//! Decodes each kind of message, and exercises the member sets and process maps that messages
//! contain.

use std::{fmt::Debug, sync::Arc};

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};
use wireup_collectives::{
    BulkSizes, EngineTypes, Flood, LamportTime, MergedVotes, Message, OperationId,
};
use wireup_fuzz::tagged;
use wireup_protocol::{
    client,
    collective::{Annotation, CollectiveKind, CollectiveResult, ContextId, Signature},
    frame, heartbeat, host, tool,
};
use wireup_types::{JobId, JobInfo, Members, NodeId, ProcId, ProcMap, Rank, RemoteBuffer};

use crate::samples::{encode_unframed, id, members, operation, requests};

/// The types with which agents instantiate the collective engine.
#[derive(Debug)]
struct Pmix;

impl EngineTypes for Pmix {
    type Annotation = Annotation;
    type Signature = Arc<Signature>;
    type RemoteBuffer = RemoteBuffer;
}

pub fn seeds() -> Vec<Vec<u8>> {
    let (operation_id, timestamp) = (OperationId([7; 16]), LamportTime(1 << 20));
    let fence = operation(CollectiveKind::Fence { group: None, count: Some(0) });
    let blocks = vec![(NodeId(0), Some(Bytes::from("run"))), (NodeId(1), None)];
    let votes = MergedVotes {
        timestamp,
        lost: vec![NodeId(2)],
        annotations: vec![Annotation::Late(id(1))],
        blocks,
        bulk_sizes: BulkSizes { min_bytes: 0, max_bytes: 9 },
    };
    let proc_map = ProcMap::from_iter([0, 0, 1, 0].map(NodeId));
    let mut stream = Vec::new();
    requests(0).iter().for_each(|request| frame::encode(request, &mut stream));
    let peer_messages: [Message<Pmix>; 2] = [
        Message::Votes(operation_id, votes),
        Message::Flood(operation_id, timestamp, Flood::Announce, fence.clone()),
    ];
    [
        tagged(
            0,
            [
                encode_unframed(&(members(0..9), members(3..5))),
                encode_unframed(&(members(5..u32::MAX), 0)),
            ],
        ),
        tagged(1, [encode_unframed(&(1..3, proc_map))]),
        tagged(2, [[&[5], &stream[..]].concat()]),
        tagged(3, requests(0).iter().map(encode_unframed)),
        tagged(
            4,
            [encode_unframed(&client::AgentMessage::InvitationEnded(
                fence,
                CollectiveResult::success(ContextId(2)),
            ))],
        ),
        tagged(5, peer_messages.iter().map(encode_unframed)),
        (6..14).map(|kind| [&[kind], &[0; 64][..]].concat()).collect(),
    ]
    .concat()
}

pub fn check(input: &[u8]) {
    let Some((kind, bytes)) = input.split_first() else { return };
    match kind {
        0 => _ = frame::decode(bytes).map(check_sets),
        1 => _ = frame::decode(bytes).map(check_proc_map),
        2 => check_stream(bytes),
        3 => round_trip::<client::ClientRequest>(bytes),
        4 => round_trip::<client::AgentMessage>(bytes),
        5 => round_trip::<Message<Pmix>>(bytes),
        6 => round_trip::<(client::ConnectRequest, client::ConnectResponse)>(bytes),
        7 => round_trip::<host::AgentConfig>(bytes),
        8 => round_trip::<host::AgentCommand>(bytes),
        9 => round_trip::<host::AgentEvent>(bytes),
        10 => round_trip::<(tool::ToolConnectResponse, tool::ToolRequest)>(bytes),
        11 => round_trip::<tool::ToolMessage>(bytes),
        12 => round_trip::<(heartbeat::HeartbeatMessage, heartbeat::DetectorMessage)>(bytes),
        13 => round_trip::<JobInfo>(bytes),
        _ => {}
    }
}

/// A decoded message re-encodes to no more bytes, and that encoding round-trips.
fn round_trip<T: Serialize + DeserializeOwned + Debug>(bytes: &[u8]) {
    let Ok(message) = frame::decode::<T>(bytes) else { return };
    let encoded = encode_unframed(&message);
    assert!(encoded.len() <= bytes.len(), "{message:?}");
    assert_eq!(encode_unframed(&frame::decode::<T>(&encoded).unwrap()), encoded);
}

/// A stream gives the same frames, whether it is read whole or fed in pieces.
fn check_stream(input: &[u8]) {
    let Some((&piece, stream)) = input.split_first() else { return };
    let (mut decoder, mut whole) = (frame::Decoder::default(), stream);
    for piece in stream.chunks(usize::from(piece) + 1) {
        decoder.feed(piece);
        while let Some(popped) = decoder.pop::<client::ClientRequest>().transpose() {
            let read = frame::read::<client::ClientRequest>(&mut whole);
            assert_eq!(
                popped.as_ref().ok().map(encode_unframed),
                read.as_ref().ok().map(encode_unframed)
            );
            if read.is_err() {
                return;
            }
        }
    }
    assert!(frame::read::<client::ClientRequest>(&mut whole).is_err());
}

/// The set operations are correct at the boundaries of every rank range, whatever its length.
fn check_sets((a, b): (Members, Members)) {
    let (union, only_a) = (a.union(&b), a.difference(&b));
    assert_eq!(union.len(), only_a.len() + b.len());
    assert_eq!(only_a.union(&b), union);
    let boundaries = |(job, ranks): (JobId, std::ops::Range<u32>)| {
        [ranks.start.saturating_sub(1), ranks.start, ranks.end - 1, ranks.end]
            .map(|rank| ProcId { job, rank: Rank(rank) })
    };
    for id in a.ranges().chain(b.ranges()).flat_map(boundaries) {
        assert_eq!(union.contains(id), a.contains(id) || b.contains(id));
        assert_eq!(only_a.contains(id), a.contains(id) && !b.contains(id));
    }
    assert!(a.iter().take(16).enumerate().all(|(index, id)| a.nth(index) == Some(id)));
    assert_eq!(a.nth(a.len()), None);
}

/// Each rank has one node, and the pieces of a range add up to it.
fn check_proc_map((ranks, proc_map): (std::ops::Range<u32>, ProcMap)) {
    assert_eq!(proc_map.node_of(Rank(proc_map.size())), None);
    let mut next = ranks.start;
    for (node, piece) in proc_map.split_by_node(ranks.clone()).filter(|_| !ranks.is_empty()) {
        assert!(piece.start == next && !piece.is_empty());
        next = piece.end;
        let last = Rank(next - 1);
        assert_eq!(proc_map.node_of(last), Some(node));
        assert!(proc_map.local_rank(last).unwrap() <= last.0);
    }
    assert_eq!(next, ranks.end.min(proc_map.size()).max(ranks.start));
}
