//! The handshake and the frames of a link, through a relay between two real ends.

use std::{
    io::{Read, Write},
    net::{Ipv4Addr, TcpListener, TcpStream},
    time::Duration,
};

use wireup_fuzz::agent::create_link_settings;
use wireup_shm::Region;
use wireup_transport::{LinkEvent, Links};
use wireup_types::{ListenAddresses, NodeId};

const LISTENER: NodeId = NodeId(0);
const CONNECTOR: NodeId = NodeId(1);
const HEADER_BYTES: usize = 24;
const PROOF_BYTES: usize = 32;
const REGION_BYTES: usize = 1 << 16;

/// Two ends, and the relay's socket towards each.
struct Relay {
    endpoints: [Links; 2],
    sockets: [TcpStream; 2],
}

impl Relay {
    /// Creates the relay. The connector has one message queued.
    fn new() -> Self {
        let settings = create_link_settings();
        let mut endpoints =
            [LISTENER, CONNECTOR].map(|node| Links::open(node, settings.clone()).unwrap());
        let relay = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        endpoints[1]
            .set_peers(vec![ListenAddresses { addresses: vec![relay.local_addr().unwrap()] }]);
        endpoints[1].send(LISTENER, b"first");
        endpoints[1].flush();
        let to_listener = TcpStream::connect(endpoints[0].listen_addresses().addresses[0]).unwrap();
        let sockets = [to_listener, relay.accept().unwrap().0];
        for socket in &sockets {
            socket.set_nonblocking(true).and_then(|()| socket.set_nodelay(true)).unwrap();
        }
        Self { endpoints, sockets }
    }

    /// Waits until an endpoint sends bytes or closes its connection.
    fn read_from(&mut self, end: usize) -> Vec<u8> {
        let (mut bytes, mut wait) = ([0; 512], Duration::ZERO);
        loop {
            self.endpoints[end].poll(Some(wait), &mut Vec::new()).unwrap();
            self.endpoints[end].flush();
            match self.sockets[end].read(&mut bytes) {
                Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {}
                read => return bytes[..read.unwrap_or(0)].to_vec(),
            }
            wait = Duration::from_millis(1);
        }
    }

    /// Sends bytes to an endpoint, which may have closed its connection.
    fn write_to(&mut self, end: usize, bytes: &[u8]) {
        let _ = self.sockets[end].write_all(bytes);
    }

    /// Relays the three handshake messages (request, response and proof), each modified by `alter`.
    fn relay_handshake(&mut self, mut alter: impl FnMut(u8, &mut [u8])) {
        for (step, from) in (0..).zip([1, 0, 1]) {
            let mut message = self.read_from(from);
            // The endpoint has closed the connection, possibly after sending its version.
            if message.len() < PROOF_BYTES {
                return;
            }
            alter(step, &mut message);
            self.write_to(1 - from, &message);
        }
    }

    /// Returns the listener's events for all the bytes that it has received.
    fn poll_events(&mut self) -> Vec<LinkEvent> {
        (0..3).for_each(|_| self.endpoints[0].poll(Some(Duration::ZERO), &mut Vec::new()).unwrap());
        std::iter::from_fn(|| self.endpoints[0].next_event()).collect()
    }

    fn assert_nothing_delivered(&mut self) {
        assert!(self.poll_events().iter().all(|event| matches!(event, LinkEvent::Notice(_))));
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        crate::free_ports_on_close();
    }
}

/// Nothing is delivered from a peer that lacks the secret.
pub fn check_unauthenticated(bytes: &[u8]) {
    let mut relay = Relay::new();
    relay.write_to(0, bytes);
    relay.assert_nothing_delivered();
}

/// Nothing is delivered if any bit of a handshake message is changed.
pub fn check_handshake(altered: u8, mask: &[u8]) {
    let (mut relay, mut is_changed) = (Relay::new(), false);
    relay.relay_handshake(|step, message| {
        // The first message follows the proof.
        let len = if step == 2 { PROOF_BYTES } else { message.len() };
        for (byte, flip) in message.iter_mut().take(len).zip(mask).filter(|_| step == altered) {
            *byte ^= flip;
            is_changed |= *flip != 0;
        }
    });
    if is_changed {
        relay.assert_nothing_delivered();
    }
}

pub fn frame_seeds() -> Vec<Vec<u8>> {
    let frame = |kind: u8, seq: u32, region: u32, offset: u64, payload: &[u8]| {
        let start = [kind, 0, payload.len() as u8, 0];
        let numbers = [seq, 1, region].map(u32::to_le_bytes);
        [&start, numbers.as_flattened(), &offset.to_le_bytes(), payload].concat()
    };
    let seeds = [
        [frame(0, 1, 0, 0, b"whole"), frame(1, 2, 0, 4, b"ha"), frame(0, 3, 0, 4, b"lf")],
        [frame(2, 1, 0, 8, b"placed"), frame(3, 2, 0, 14, b""), frame(2, 3, 1, 8, b"placed")],
        [frame(4, 0, 0, 0, b""), frame(5, 0, 0, 0, b"\x01\x01"), frame(5, 0, 0, 0, b"\x02\x01x")],
    ];
    seeds.iter().map(|frames| [vec![30], frames.concat()].concat()).collect()
}

/// A peer's frames, split in two, deliver no more bytes than they contain and write only inside the
/// registered region.
pub fn check_frames(input: &[u8]) {
    let Some((&split_index, stream)) = input.split_first() else { return };
    if declares_long_message(stream) {
        return;
    }
    let mut relay = Relay::new();
    relay.relay_handshake(|_, _| {});
    while !relay.poll_events().contains(&LinkEvent::Message(CONNECTOR, "first".into())) {}
    let buffer =
        relay.endpoints[0].register_buffer(CONNECTOR, Region::anonymous(REGION_BYTES).unwrap());
    (0..3).for_each(|_| relay.endpoints[0].send(CONNECTOR, b"to be acknowledged"));

    let (first, second) = stream.split_at(stream.len().min(split_index.into()));
    let mut delivered = 0;
    for piece in [first, second] {
        relay.write_to(0, piece);
        for event in relay.poll_events() {
            match event {
                LinkEvent::Message(_, message) => delivered += HEADER_BYTES + message.len(),
                LinkEvent::RemoteWrite { region, end } => {
                    assert!(region == buffer.id && end <= REGION_BYTES)
                }
                _ => {}
            }
        }
    }
    assert!(delivered <= stream.len());
}

/// A peer may make the receiver allocate up to 1 GiB, which exceeds the fuzzer's limit.
fn declares_long_message(mut stream: &[u8]) -> bool {
    while let Some(&[kind, _, low, high, .., a, b, c, d, e, f, g, h]) =
        stream.first_chunk::<HEADER_BYTES>()
    {
        if kind <= 1 && (1 << 20..=1 << 30).contains(&u64::from_le_bytes([a, b, c, d, e, f, g, h]))
        {
            return true;
        }
        stream = stream
            .get(HEADER_BYTES + usize::from(u16::from_le_bytes([low, high]))..)
            .unwrap_or(&[]);
    }
    false
}
