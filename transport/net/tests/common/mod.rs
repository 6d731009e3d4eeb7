//! The nodes of one job, polled in turn by one thread.

use std::{
    env,
    process::Command,
    time::{Duration, Instant},
};

use bytes::Bytes;
use wireup_shm::Region;
use wireup_transport::{LinkEvent, Links};
use wireup_types::{LinkSettings, NodeId, RegionId, RemoteBuffer, Secret, Transport};

pub const A: NodeId = NodeId(0);
pub const B: NodeId = NodeId(1);
const PROGRESS_TIMEOUT: Duration = Duration::from_secs(30);

pub fn loopback_settings(transport: Transport) -> LinkSettings {
    LinkSettings { transport, ..LinkSettings::loopback(Secret::generate().unwrap()) }
}

/// Bytes that differ with their position and with `seed`.
pub fn make_pattern(len: usize, seed: usize) -> Vec<u8> {
    let cycle: Vec<u8> = (0..251).map(|i| (i + seed) as u8).collect();
    let mut bytes = cycle.repeat(len.div_ceil(cycle.len()));
    bytes.truncate(len);
    bytes
}

/// A node's links, and every event that they have reported.
pub struct Node {
    pub links: Links,
    pub messages: Vec<Bytes>,
    pub remote_writes: Vec<(RegionId, usize)>,
    pub unreachable: Vec<(NodeId, String)>,
    pub reachable: Vec<NodeId>,
    pub notices: Vec<String>,
}

impl Node {
    pub fn open(me: NodeId, settings: &LinkSettings) -> Self {
        let links = Links::open(me, settings.clone()).unwrap_or_else(|error| panic!("{error}"));
        Self {
            links,
            messages: vec![],
            remote_writes: vec![],
            unreachable: vec![],
            reachable: vec![],
            notices: vec![],
        }
    }

    pub fn poll(&mut self, timeout: Duration) {
        self.links.poll(Some(timeout), &mut Vec::new()).unwrap();
        while let Some(event) = self.links.next_event() {
            match event {
                LinkEvent::Message(_, message) => self.messages.push(message),
                LinkEvent::RemoteWrite { region, end } => self.remote_writes.push((region, end)),
                LinkEvent::Unreachable(peer, reason) => self.unreachable.push((peer, reason)),
                LinkEvent::Reachable(peer) => self.reachable.push(peer),
                LinkEvent::Notice(text) => self.notices.push(text),
            }
        }
    }

    /// Asserts that one of the next 20 polls sleeps for its whole timeout.
    pub fn assert_becomes_idle(&mut self) {
        const POLL_TIMEOUT: Duration = Duration::from_millis(100);
        let slept = (0..20).any(|_| {
            let start = Instant::now();
            self.poll(POLL_TIMEOUT);
            start.elapsed() >= POLL_TIMEOUT
        });
        assert!(slept, "an idle node keeps waking");
    }
}

pub struct Cluster(pub Vec<Node>);

impl Cluster {
    pub fn new(settings: &[LinkSettings]) -> Self {
        let mut nodes: Vec<_> =
            (0..).zip(settings).map(|(id, settings)| Node::open(NodeId(id), settings)).collect();
        let addresses: Vec<_> = nodes.iter().map(|node| node.links.listen_addresses()).collect();
        nodes.iter_mut().for_each(|node| node.links.set_peers(addresses.clone()));
        Self(nodes)
    }

    pub fn links(&mut self, node: NodeId) -> &mut Links {
        &mut self.0[node.0 as usize].links
    }

    #[track_caller]
    pub fn run_until(&mut self, mut is_done: impl FnMut(&[Node]) -> bool) {
        let start = Instant::now();
        while !is_done(&self.0) {
            let notices = || self.0.iter().map(|node| &node.notices).collect::<Vec<_>>();
            assert!(start.elapsed() < PROGRESS_TIMEOUT, "no progress; notices: {:?}", notices());
            self.0.iter_mut().for_each(|node| node.poll(Duration::ZERO));
            std::thread::yield_now();
        }
    }

    /// Asserts that `to` receives exactly `expected`, and clears its messages.
    #[track_caller]
    pub fn expect_messages(&mut self, to: NodeId, expected: &[impl AsRef<[u8]>]) {
        self.run_until(|nodes| nodes[to.0 as usize].messages.len() >= expected.len());
        let received = std::mem::take(&mut self.0[to.0 as usize].messages);
        assert!(received.iter().map(|message| &message[..]).eq(expected.iter().map(AsRef::as_ref)));
    }

    #[track_caller]
    pub fn round_trip(&mut self) {
        for (from, to) in [(A, B), (B, A)] {
            self.links(from).send(to, b"ping");
            self.expect_messages(to, &[b"ping"]);
        }
    }

    /// Sends messages of boundary sizes in both directions at once. `between_rounds` runs after
    /// each round.
    #[track_caller]
    pub fn exchange_messages(&mut self, rounds: usize, mut between_rounds: impl FnMut(&mut Self)) {
        let sizes = [0, 1, 200, 1025, 5000, 61_440, 61_441, 150_000, 7, 7];
        let sent: Vec<_> = (0..rounds).map(|i| make_pattern(sizes[i % sizes.len()], i)).collect();
        for message in &sent {
            for (from, to) in [(A, B), (B, A)] {
                self.links(from).send(to, message);
                self.0[from.0 as usize].poll(Duration::ZERO);
            }
            between_rounds(self);
        }
        self.expect_messages(A, &sent);
        self.expect_messages(B, &sent);
    }

    /// Queues a remote write of `len` bytes from A to B.
    pub fn start_transfer(&mut self, len: usize) -> Transfer {
        let [source_region, region] = [(); 2].map(|()| Region::anonymous(len).unwrap());
        source_region.write(0, &make_pattern(len, 3));
        let source = self.links(A).register_buffer(B, source_region).id;
        let buffer = self.links(B).register_buffer(A, region.clone());
        self.links(A).write_remote(B, buffer, source, 0..len, 0);
        Transfer { source, buffer, region }
    }

    #[track_caller]
    pub fn finish_transfer(&mut self, Transfer { source, buffer, region }: Transfer) {
        self.run_until(|nodes| nodes[1].remote_writes.last() == Some(&(buffer.id, region.len())));
        assert!(region.read(0..region.len()) == make_pattern(region.len(), 3));
        let progress = std::mem::take(&mut self.0[1].remote_writes);
        assert!(progress.len() > 1 && progress.is_sorted_by(|a, b| a < b), "{progress:?}");
        self.links(A).deregister_buffer(source);
        self.links(B).deregister_buffer(buffer.id);
    }

    /// Deregisters the target of a remote write in flight, and asserts that nothing else is
    /// affected.
    pub fn deregister_target_in_flight(&mut self) {
        let Transfer { source, buffer, region } = self.start_transfer(1 << 20);
        self.links(B).deregister_buffer(buffer.id);
        self.links(A).send(B, b"after");
        self.expect_messages(B, &[b"after"]);
        self.links(A).write_remote(B, buffer, source, 0..4096, 0);
        self.round_trip();
        assert!(region.read(0..region.len()).iter().all(|&byte| byte == 0));
        assert_eq!(self.0[1].remote_writes, []);
        self.links(A).deregister_buffer(source);
    }

    /// Asserts that a steady stream of small messages does not count as backed up, and that a
    /// message of `oversized_len` bytes does until it is received.
    pub fn assert_backs_up_only_when_full(&mut self, oversized_len: usize) {
        for _ in 0..10 {
            self.links(A).send(B, b"steady");
            assert!(!self.links(A).is_backed_up());
            self.expect_messages(B, &[b"steady"]);
        }
        let oversized = Bytes::from(vec![0; oversized_len]);
        self.links(A).send_parts(B, &[], std::slice::from_ref(&oversized));
        assert!(self.links(A).is_backed_up());
        self.expect_messages(B, &[oversized]);
        assert!(!self.links(A).is_backed_up());
    }

    #[track_caller]
    pub fn assert_no_warnings(&self) {
        for node in &self.0 {
            assert_eq!((&node.notices[..], &node.unreachable[..]), (&[][..], &[][..]));
        }
    }
}

pub struct Transfer {
    pub source: RegionId,
    pub buffer: RemoteBuffer,
    pub region: Region,
}

/// Runs the test `name` again in a process of its own, under the command `wrapper` if there is one,
/// and returns that process's standard error. In that process it returns `None`.
pub fn rerun_in_subprocess(name: &str, wrapper: &[&str]) -> Option<String> {
    const SUBPROCESS_VARIABLE: &str = "WIREUP_TEST_SUBPROCESS";
    if env::var_os(SUBPROCESS_VARIABLE).is_some() {
        return None;
    }
    let mut command = Command::new("env");
    command.arg(format!("{SUBPROCESS_VARIABLE}=1")).args(wrapper).arg(env::current_exe().unwrap());
    let output = command.args(["--include-ignored", "--exact", name]).output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success() && stdout.contains(" 1 passed"), "{stdout}{stderr}");
    Some(stderr)
}
