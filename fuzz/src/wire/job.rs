//! Sends arbitrary requests from three ranks to two real agents, neither of which may fail. The
//! agents' messages to each other cross a real link.

use std::os::{
    fd::{AsFd, OwnedFd},
    linux::net::SocketAddrExt,
    unix::net::{SocketAddr, UnixStream},
};

use wireup_fuzz::agent::{Agent, NAMESPACE, create_link_settings};
use wireup_protocol::{
    client::{AgentMessage, ClientRequest},
    frame, handshake,
    host::{AgentCommand, AgentEvent, Algorithm, ProcExit},
    segments::ClientSegment,
    service::ServiceRequest,
};
use wireup_shm::{PipeReader, PipeWriter, Shared};
use wireup_sys::receive_with_descriptors;
use wireup_types::{Proc, Rank};

use crate::samples::{encode_unframed, id, requests};

const NODES: [u32; 3] = [0, 0, 1];

/// Whether to use the ring algorithm, and a list of steps: a rank with a request, or with `None` to
/// kill it.
type Script = (bool, Vec<(u8, Option<ClientRequest>)>);

pub fn seeds() -> Vec<Vec<u8>> {
    let from_all_ranks =
        |kind| (0..3).map(move |rank: u8| (rank, Some(requests(rank.into()).swap_remove(kind))));
    let seeds = |kind| {
        let with_crash = from_all_ranks(kind).take(2).chain([(2, None)]);
        let scripts: [Script; 2] = [
            (true, from_all_ranks(0).chain(from_all_ranks(kind)).collect()),
            (false, with_crash.collect()),
        ];
        scripts.map(|script| encode_unframed(&script))
    };
    (0..requests(0).len()).flat_map(seeds).collect()
}

pub fn check(input: &[u8]) {
    let Ok((uses_ring, script)) = frame::decode::<Script>(input) else { return };
    let (links, algorithm) = (create_link_settings(), [Algorithm::Auto, Algorithm::Ring]);
    let agents =
        [0, 1].map(|node| Agent::start(node, &NODES, &links, algorithm[uses_ring as usize]));
    let addresses = Vec::from_iter(agents.iter().map(|agent| agent.addresses.clone()));
    let peers = AgentCommand::SetPeers { addresses, failure_detector: None };
    agents.iter().for_each(|agent| agent.send_command(&peers));
    let get_agent = |rank: usize| &agents[NODES[rank] as usize];
    let mut ranks = [0, 1, 2].map(|rank| Some(RawClient::new(get_agent(rank), rank as u32)));

    for (rank, request) in script.into_iter().take(32) {
        let rank = usize::from(rank) % NODES.len();
        match (request, &mut ranks[rank]) {
            (Some(request), Some(client)) => client.send(request),
            (None, client @ Some(_)) => {
                *client = None;
                get_agent(rank)
                    .send_command(&AgentCommand::ProcExited(id(rank as u32), ProcExit::Signal(9)));
            }
            (_, None) => {}
        }
        synchronize_agent(get_agent(rank));
    }
    // Enough iterations for an agreement, a ring allgather and the closing agreement.
    agents.iter().cycle().take(12).for_each(synchronize_agent);
    ranks.iter().flatten().for_each(RawClient::check_replies);
    crate::free_ports_on_close();
    agents.into_iter().for_each(Agent::stop);
}

/// Waits until the agent has handled its clients' pending requests.
fn synchronize_agent(agent: &Agent) {
    agent.send_command(&AgentCommand::QueryPendingCalls);
    loop {
        match frame::read(&mut &agent.host).unwrap() {
            AgentEvent::PendingCalls(_) => return,
            AgentEvent::Fatal(message) => panic!("{message}"),
            _ => {}
        }
    }
}

/// A rank that writes to its client segment directly, without the client library.
struct RawClient {
    _socket: UnixStream,
    segment: Shared<ClientSegment>,
    writer: PipeWriter,
}

impl RawClient {
    fn new(agent: &Agent, rank: u32) -> Self {
        let address = SocketAddr::from_abstract_name(&agent.socket).unwrap();
        let socket = UnixStream::connect_addr(&address).unwrap();
        let request = handshake::encode_versioned(&Proc::new(NAMESPACE, Rank(rank)));
        rustix::io::write(&socket, &request).unwrap();
        let descriptors: Vec<OwnedFd> = receive_with_descriptors(&socket).unwrap().1;
        let segment = Shared::map(descriptors[1].as_fd()).unwrap();
        Self { _socket: socket, segment, writer: PipeWriter::default() }
    }

    fn send(&mut self, mut request: ClientRequest) {
        match &mut request {
            // It takes no input, and starts a thread that would outlive this run.
            ClientRequest::Topology(_) => return,
            // The agent would remove whatever files were named.
            ClientRequest::Service(_, service) => {
                if let ServiceRequest::RegisterCleanup(_, entries) = &mut **service {
                    entries.clear();
                }
            }
            _ => {}
        }
        let mut bytes = Vec::new();
        frame::encode(&request, &mut bytes);
        assert_eq!(self.writer.write(&self.segment.requests, &bytes), bytes.len());
    }

    /// No rank can make the agent send an undecodable message to another rank.
    fn check_replies(&self) {
        let (mut bytes, mut decoder) = (Vec::new(), frame::Decoder::default());
        PipeReader::default().read(&self.segment.messages, &mut bytes).unwrap();
        decoder.feed(&bytes);
        while decoder.pop::<AgentMessage>().unwrap().is_some() {}
    }
}
