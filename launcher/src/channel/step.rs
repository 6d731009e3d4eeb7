//! Launch channels to the nodes of one Slurm step.
//!
//! srun cannot give each task a stream of its own, so each task connects to the launcher over TCP.
//! srun's standard input carries a key to all tasks, with which both ends of a connection sign the
//! other's nonce and the address that was connected to. The socket then becomes the standard input
//! and output of `wireup node`.

use std::{
    cell::RefCell,
    collections::{HashMap, VecDeque},
    env, io,
    net::SocketAddr,
    os::{fd::OwnedFd, unix::process::CommandExt},
    rc::Rc,
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, DuplexStream, copy_bidirectional, duplex},
    net::{TcpListener, TcpStream},
    select,
    sync::mpsc::UnboundedSender,
    task::{JoinHandle, JoinSet, spawn_local},
    time::{sleep, timeout},
};
use wireup_protocol::frame;
use wireup_types::{LinkSettings, Secret};

use super::{
    child::{ChildChannel, terminate_process},
    framing::READ_CHUNK_BYTES,
    messages::{EventEnvelope, EventSender, NodeSetup, NodeTarget, SharedConfig, StartMode},
    process::ChannelProcess,
    stderr_tail::StderrTail,
    tree_state::TreeState,
};
use crate::{
    error::{ErrorContext, SystemError},
    hosts,
    node_errors::ChannelError,
    pipe::{to_async_reader, to_async_writer},
    process::{Reaper, block_on},
    remote::LaunchAgent,
};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How many handshakes may be in progress besides one for each node that has yet to connect.
const MAX_EXTRA_HANDSHAKES: usize = 64;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);
/// How long srun has to exit after its last task's channel has closed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);
const TASK_PURPOSE: &str = "wireup step task";
const LAUNCHER_PURPOSE: &str = "wireup step launcher";

/// The nodes that have not connected, by login.
type PendingNodes = Rc<RefCell<HashMap<String, DuplexStream>>>;

/// Starts `targets` as one step, and returns their channels.
pub fn start_step(
    config: &Rc<SharedConfig>,
    targets: &[NodeTarget],
    reaper: &Reaper,
    events: &UnboundedSender<EventEnvelope>,
    tree: &Rc<TreeState>,
) -> Result<Vec<ChildChannel>, SystemError> {
    let operation = "listen for the nodes of the Slurm step";
    let settings = LinkSettings { loopback_only: false, ..config.links.clone() };
    let (listener, addresses) =
        wireup_transport::open_listener(&settings).map_err(io::Error::other).context(operation)?;
    let listener = TcpListener::from_std(listener).context(operation)?;
    let (key, mut setup_frame) = (Secret::generate().context(operation)?, Vec::new());
    frame::encode(&(&key, &addresses.addresses), &mut setup_frame);

    let logins: Vec<_> = targets.iter().filter_map(|target| target.login.as_deref()).collect();
    let ChannelProcess { program, child, streams: [stdin, _stdout, stderr] } =
        ChannelProcess::spawn_command(config.launch_agent.build_step_command(&logins)?)?;
    let mut stdin = to_async_writer(stdin).context(operation)?;
    let mut stderr = StderrTail::new(to_async_reader(stderr).context(operation)?);
    let pid = child.into_pid();
    let mut exit = Box::pin(reaper.watch_child(pid));

    let (pending, step_error) = (PendingNodes::default(), Rc::new(RefCell::new(None)));
    // Each channel holds a sender, so the receiver learns when the last one has closed.
    let (open_guard, mut all_closed) = tokio::sync::mpsc::unbounded_channel::<()>();
    let start_channel = |(target, login): (&NodeTarget, &str)| {
        let (near_end, far_end) = duplex(READ_CHUNK_BYTES);
        pending.borrow_mut().insert(login.into(), far_end);
        let setup = NodeSetup {
            config: config.clone(),
            target: target.clone(),
            descendants: Vec::new(),
            is_relayed: false,
            mode: StartMode::Start,
        };
        let events = EventSender { node: target.node, queue: events.clone() };
        let (open_guard, step_error) = (open_guard.clone(), step_error.clone());
        ChildChannel::start_on_stream(near_end, setup, events, tree.clone(), move || {
            drop(open_guard);
            step_error.borrow().clone().unwrap_or(ChannelError::ConnectionClosed)
        })
    };
    let channels = targets.iter().zip(logins).map(start_channel).collect();

    // The launcher runs until every sender is dropped, and so outlives srun.
    let (reaper, running_guard) = (reaper.clone(), events.clone());
    spawn_local(async move {
        let _ = stdin.write_all(&setup_frame).await;
        drop(stdin);
        let accepter = spawn_local(accept_nodes(listener, key, pending.clone()));
        let mut last_lines = Vec::new();
        let mut record_error = |lines: Vec<String>| {
            last_lines.extend(lines);
            last_lines.drain(..last_lines.len().saturating_sub(StderrTail::SUMMARY_LINES));
            let summary = (!last_lines.is_empty()).then(|| last_lines.join("; "));
            step_error.replace(summary.map(ChannelError::Stderr));
        };
        loop {
            select! {
                () = stderr.read_more() => {
                    let lines = stderr.take_lines();
                    let failed_hosts = Vec::from_iter(lines.iter().flat_map(|line| parse_failed_hosts(line)));
                    record_error(lines);
                    // A task that fails before it connects has no connection that would close.
                    failed_hosts.iter().for_each(|host| drop(pending.borrow_mut().remove(host)));
                }
                exit = &mut exit => {
                    record_error(Vec::from_iter(stderr.take_summary()));
                    if !pending.borrow().is_empty() {
                        let exited = ChannelError::ExitedBeforeHandshake { program, exit: Some(exit) };
                        step_error.borrow_mut().get_or_insert(exited);
                    }
                    break;
                }
                _ = all_closed.recv() => {
                    let wait_time = if pending.borrow().is_empty() { EXIT_TIMEOUT } else { Duration::ZERO };
                    terminate_process(&reaper, pid, exit, wait_time).await;
                    break;
                }
            }
        }
        accepter.abort();
        pending.borrow_mut().clear();
        drop((running_guard, _stdout));
    });
    Ok(channels)
}

/// Returns the hosts in a line such as `srun: error: n[1-2]: tasks 0-1: Exited with exit code 1`.
fn parse_failed_hosts(line: &str) -> Vec<String> {
    let list = line.strip_prefix("srun: error: ").and_then(|rest| rest.split_once(": task"));
    list.and_then(|(list, _)| hosts::expand_list(list).ok()).unwrap_or_default()
}

async fn accept_nodes(listener: TcpListener, key: Secret, pending: PendingNodes) {
    let mut handshakes = VecDeque::<JoinHandle<()>>::new();
    while !pending.borrow().is_empty() {
        let Ok((mut stream, _)) = listener.accept().await else {
            sleep(ACCEPT_RETRY_DELAY).await;
            continue;
        };
        // Unauthenticated connections must not use up the launcher's descriptors.
        let max_handshakes = pending.borrow().len() + MAX_EXTRA_HANDSHAKES;
        if handshakes.len() >= max_handshakes {
            handshakes.retain(|handshake| !handshake.is_finished());
            let excess_count = (handshakes.len() + 1).saturating_sub(max_handshakes);
            handshakes.drain(..excess_count).for_each(|oldest| oldest.abort());
        }
        let (key, pending) = (key.clone(), pending.clone());
        handshakes.push_back(spawn_local(async move {
            let handshake = async {
                let challenge = exchange_nonces(&mut stream, true).await?;
                let name = read_signed(&mut stream, &key, TASK_PURPOSE, &challenge).await?;
                let channel = pending.borrow_mut().remove(&*String::from_utf8_lossy(&name));
                let channel = channel.ok_or(io::ErrorKind::NotFound)?;
                write_signed(&mut stream, &key, LAUNCHER_PURPOSE, challenge).await?;
                io::Result::Ok(channel)
            };
            if let Ok(Ok(mut channel)) = timeout(HANDSHAKE_TIMEOUT, handshake).await {
                spawn_local(async move { copy_bidirectional(&mut stream, &mut channel).await });
            }
        }));
    }
}

/// Returns the same bytes at both ends: both nonces, and the launcher's address.
async fn exchange_nonces(stream: &mut TcpStream, is_launcher: bool) -> io::Result<Vec<u8>> {
    stream.set_nodelay(true)?;
    let (local, mut remote) = (*Secret::generate()?.as_bytes(), [0; 32]);
    stream.write_all(&local).await?;
    stream.read_exact(&mut remote).await?;
    let (address, nonces) = match is_launcher {
        true => (stream.local_addr()?, [local, remote]),
        false => (stream.peer_addr()?, [remote, local]),
    };
    let address = format!("{} {}\n", address.ip().to_canonical(), address.port());
    Ok([nonces.as_flattened(), address.as_bytes()].concat())
}

async fn write_signed(
    stream: &mut TcpStream,
    key: &Secret,
    purpose: &str,
    message: Vec<u8>,
) -> io::Result<()> {
    let signed = key.sign(purpose, message);
    stream.write_all(&[&(signed.len() as u16).to_be_bytes()[..], &signed].concat()).await
}

/// Reads a signed message that starts with `challenge`, and returns the rest of it.
async fn read_signed(
    stream: &mut TcpStream,
    key: &Secret,
    purpose: &str,
    challenge: &[u8],
) -> io::Result<Vec<u8>> {
    let mut signed = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut signed).await?;
    let rest = key.verify(purpose, &signed).and_then(|message| message.strip_prefix(challenge));
    Ok(rest.ok_or(io::ErrorKind::PermissionDenied)?.to_vec())
}

/// Runs one task of the step: connects to the launcher, and becomes `wireup node`. It returns only
/// on failure.
pub fn serve_step_task() -> Result<(), SystemError> {
    let (key, addresses): (Secret, Vec<SocketAddr>) = frame::read(&mut io::stdin())
        .context("receive a step's setup, which only `wireup run` sends")?;
    let name = env::var("SLURMD_NODENAME").unwrap_or_else(|_| hosts::get_hostname());
    let operation = format!("connect from {name} to the launcher at {addresses:?}");
    let socket = block_on(async {
        let mut attempts = JoinSet::new();
        for address in addresses {
            let (key, name) = (key.clone(), name.clone());
            attempts.spawn_local(async move {
                let mut stream = TcpStream::connect(address).await?;
                let challenge = exchange_nonces(&mut stream, false).await?;
                let message = [&challenge, name.as_bytes()].concat();
                write_signed(&mut stream, &key, TASK_PURPOSE, message).await?;
                read_signed(&mut stream, &key, LAUNCHER_PURPOSE, &challenge).await?;
                let stream = stream.into_std()?;
                stream.set_nonblocking(false).map(|()| OwnedFd::from(stream))
            });
        }
        let mut result = Err(io::ErrorKind::AddrNotAvailable.into());
        while result.is_err()
            && let Some(Ok(attempt)) = attempts.join_next().await
        {
            result = attempt;
        }
        result.context(&operation)
    })?;
    let mut command = LaunchAgent::default().build_command(None)?;
    command.stdin(socket.try_clone().context(&operation)?).stdout(socket);
    Err::<(), _>(command.exec()).context("run `wireup node`")
}

#[test]
fn parse_failed_hosts_expands_the_host_list_of_a_task_error() {
    let line = "srun: error: n[1-2],gpu7: tasks 0-2: Exited with exit code 1";
    assert_eq!(parse_failed_hosts(line), ["n1", "n2", "gpu7"]);
    assert!(parse_failed_hosts("srun: error: Unable to create step for job 1").is_empty());
}
