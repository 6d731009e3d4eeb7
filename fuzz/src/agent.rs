//! A real agent on a thread of this process, with the fuzzer as its host.

use std::{
    fs::File,
    os::unix::net::UnixStream,
    process::ExitCode,
    thread::{self, JoinHandle},
    time::Duration,
};

use wireup_protocol::{
    frame, handshake,
    host::{AgentCommand, AgentConfig, AgentEvent, Algorithm},
};
use wireup_shm::SpinWait;
use wireup_types::{
    JobId, JobSpec, LinkSettings, ListenAddresses, NodeId, Rank, Secret, Transport,
};

/// The name of the one job.
pub const NAMESPACE: &str = "wireup-fuzz";

/// A running agent.
pub struct Agent {
    /// The host's end of its socket.
    pub host: UnixStream,
    /// The name of the socket for clients.
    pub socket: String,
    /// The addresses for other agents.
    pub addresses: ListenAddresses,
    thread: JoinHandle<ExitCode>,
}

/// Links over loopback, with a new secret.
pub fn create_link_settings() -> LinkSettings {
    let secret = Secret::generate().unwrap();
    LinkSettings { transport: Transport::Tcp, ..LinkSettings::loopback(secret) }
}

impl Agent {
    /// Starts the agent of `node`, in a job whose ranks are on `nodes`.
    pub fn start(node: u32, nodes: &[u32], links: &LinkSettings, algorithm: Algorithm) -> Self {
        SpinWait::never_yield();
        let (mut host, agent_socket) = UnixStream::pair().unwrap();
        rustix::stdio::dup2_stdin(agent_socket).unwrap();
        let thread = thread::spawn(wireup_agent::run);
        handshake::receive_version(&mut host).unwrap();
        rustix::stdio::dup2_stdin(File::open("/dev/null").unwrap()).unwrap();

        let config = AgentConfig {
            log_filter: None,
            node: NodeId(node),
            hostnames: (0..=*nodes.iter().max().unwrap()).map(|n| format!("n{n}")).collect(),
            links: links.clone(),
            algorithm,
            keep_going: true,
            skip_default_handlers: false,
            under_resource_manager: false,
            host_issues_credentials: false,
            node_timeout: Duration::from_secs(3600),
            loss_timeout: Duration::from_secs(3600),
            // Oversubscribed, which disables spinning and prefaulting.
            processes_on_machine: 1 << 16,
        };
        let job = JobSpec {
            id: JobId(0),
            namespace: NAMESPACE.into(),
            proc_map: nodes.iter().copied().map(NodeId).collect(),
            app_starts: vec![Rank(0)],
            info: Vec::new(),
        };
        handshake::send_version(&mut host).unwrap();
        frame::write(&mut host, &config).unwrap();
        frame::write(&mut host, &AgentCommand::RegisterJob(job)).unwrap();
        match frame::read(&mut host).unwrap() {
            AgentEvent::Ready { socket, addresses } => Self { host, socket, addresses, thread },
            other => panic!("{other:?}"),
        }
    }

    /// Sends a command.
    pub fn send_command(&self, command: &AgentCommand) {
        frame::write(&mut &self.host, command).unwrap();
    }

    /// Closes the connection, and asserts that the agent exits successfully.
    pub fn stop(self) {
        self.host.shutdown(std::net::Shutdown::Both).unwrap();
        assert_eq!(self.thread.join().unwrap(), ExitCode::SUCCESS);
    }
}
