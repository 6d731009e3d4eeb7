//! Moves messages between the [`FailureDetector`] and the network. It has its own thread, so that
//! nothing else that the launcher does can delay a heartbeat's echo.

use std::{sync::mpsc, thread, time::Instant};

use tokio::sync::mpsc::UnboundedSender;
use wireup_protocol::{
    failure_detector::{DetectorOutput, FailureDetector},
    frame,
};
use wireup_transport::{LinkError, LinkEvent, Links};
use wireup_types::{LinkSettings, ListenAddresses, NodeId, Transport};

use crate::{
    controller::ControllerEvent,
    error::{ErrorContext, SystemError},
    plan::LaunchPlan,
};

/// The handle of the thread, which exits when this is dropped.
pub struct DetectorThread {
    requests: mpsc::Sender<Request>,
    waker: mio::Waker,
    thread: Option<thread::JoinHandle<()>>,
}

enum Request {
    Watch(Vec<NodeId>),
    Remove(NodeId),
    Stop,
}

impl DetectorThread {
    /// Starts the thread, and returns the addresses to which agents must send heartbeats. Nodes
    /// beyond the first `max_connections` are disconnected after each echo, and reconnect to send the
    /// next heartbeat.
    pub fn start<E: From<SystemError> + From<LinkError>>(
        plan: &LaunchPlan,
        max_connections: usize,
        events: UnboundedSender<ControllerEvent>,
    ) -> Result<(Self, ListenAddresses), E> {
        let own_id = NodeId(plan.placement.node_count() as u32);
        let settings = LinkSettings { transport: Transport::Tcp, ..plan.links.clone() };
        let detector = FailureDetector::new(plan.node_timeout, plan.loss_timeout, Instant::now());
        let (requests, request_receiver) = mpsc::channel();
        let (open_sender, open_result) = mpsc::channel();
        // `Links` is not `Send`, so the thread opens it.
        let run_thread = move || match open_links(own_id, settings) {
            Err(error) => drop(open_sender.send(Err(error))),
            Ok((links, waker)) => {
                let _ = open_sender.send(Ok((links.listen_addresses(), waker)));
                if let Err(error) =
                    run_detector(links, detector, max_connections, &request_receiver, &events)
                {
                    let _ = events.send(ControllerEvent::DetectorFailed(error.to_string()));
                }
            }
        };
        let thread = thread::Builder::new().name("detector".into());
        let thread = thread.spawn(run_thread).context("start the failure detector's thread")?;
        let (addresses, waker) = open_result.recv().expect("the thread reports its result")?;
        Ok((Self { requests, waker, thread: Some(thread) }, addresses))
    }

    /// See [`FailureDetector::watch_node`].
    pub fn watch_nodes(&self, nodes: Vec<NodeId>) {
        self.send_request(Request::Watch(nodes));
    }

    /// See [`FailureDetector::remove_node`].
    pub fn remove_node(&self, node: NodeId) {
        self.send_request(Request::Remove(node));
    }

    fn send_request(&self, request: Request) {
        // A thread that has exited has reported why.
        let _ = self.requests.send(request);
        let _ = self.waker.wake();
    }
}

impl Drop for DetectorThread {
    fn drop(&mut self) {
        self.send_request(Request::Stop);
        let _ = self.thread.take().map(thread::JoinHandle::join);
    }
}

fn open_links(own_id: NodeId, settings: LinkSettings) -> Result<(Links, mio::Waker), LinkError> {
    let links = Links::open(own_id, settings)?;
    let waker = mio::Waker::new(links.registry(), mio::Token(0))?;
    Ok((links, waker))
}

fn run_detector(
    mut links: Links,
    mut detector: FailureDetector,
    max_connections: usize,
    requests: &mpsc::Receiver<Request>,
    events: &UnboundedSender<ControllerEvent>,
) -> Result<(), LinkError> {
    loop {
        let deadline = detector.poll_timeout();
        let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        links.poll(timeout, &mut Vec::new())?;
        let now = Instant::now();
        for request in requests.try_iter() {
            match request {
                Request::Watch(nodes) => {
                    nodes.into_iter().for_each(|node| detector.watch_node(now, node));
                }
                Request::Remove(node) => detector.remove_node(now, node),
                Request::Stop => return Ok(()),
            }
        }
        let mut excess_nodes = Vec::new();
        while let Some(event) = links.next_event() {
            if let LinkEvent::Message(from, bytes) = event
                && let Ok(message) = frame::decode(&bytes)
            {
                detector.handle_message(now, from, message);
                excess_nodes.extend((from.0 as usize >= max_connections).then_some(from));
            }
        }
        detector.handle_timeout(now);
        while let Some(output) = detector.poll_output() {
            match output {
                DetectorOutput::Send(node, message) => {
                    let mut bytes = Vec::new();
                    frame::encode_unframed(&message, &mut bytes);
                    links.send(node, &bytes);
                }
                DetectorOutput::Disconnect(node) => links.remove_peer(node),
                DetectorOutput::ReportSilence(node, is_silent) => {
                    let _ = events.send(ControllerEvent::HeartbeatSilence(node, is_silent));
                }
                DetectorOutput::Evict(node, reason) => {
                    let _ = events.send(ControllerEvent::Evicted(node, reason));
                }
            }
        }
        excess_nodes.into_iter().for_each(|node| links.close_connection(node));
    }
}
