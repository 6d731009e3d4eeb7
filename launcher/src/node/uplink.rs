//! The node daemon's handle to its launch channel, and to the nodes that it starts.

use std::{io, os::fd::AsFd, rc::Rc};

use rustix::process::Pid;
use tokio::{
    select,
    sync::{Semaphore, mpsc, watch},
    task::{JoinHandle, spawn_local},
    time::sleep,
};

use super::{
    iof::OutputForwarder,
    relay::{Adoption, Channel, Relay, UplinkInput},
};
use crate::{
    channel::{
        CLOSE_TIMEOUT, EventEnvelope, EventSender, LaunchTree, NodeSetup, OUTPUT_WINDOW_BYTES,
    },
    error::{ErrorContext, SystemError},
    process::Reaper,
};

pub struct Uplink {
    inputs: mpsc::UnboundedReceiver<UplinkInput>,
    /// Ends when every [`EventSender`] has been dropped and its events are written.
    relay: JoinHandle<()>,
    subtree: Rc<LaunchTree>,
    output_credits: Rc<Semaphore>,
    has_failed: watch::Sender<bool>,
}

impl Uplink {
    /// Starts this node's subtree, and then starts routing the commands on standard input and writing
    /// `event_queue` to standard output.
    pub async fn start(
        setup: &NodeSetup,
        reaper: &Reaper,
        events: &EventSender,
        event_queue: mpsc::UnboundedReceiver<EventEnvelope>,
    ) -> Result<Self, SystemError> {
        let open_channel = || {
            let input = io::stdin().as_fd().try_clone_to_owned()?;
            let channel = Channel::open(input, io::stdout().as_fd().try_clone_to_owned()?)?;
            Ok((channel, setup.may_be_adopted().then(|| Adoption::new(setup)).transpose()?))
        };
        let (channel, adoption) = io::Result::context(open_channel(), "open the launch channel")?;
        let subtree = LaunchTree::start_relay(setup, reaper, &events.queue).await;
        let output_credits = Rc::new(Semaphore::new(OUTPUT_WINDOW_BYTES));
        let ((daemon, inputs), has_failed) = (mpsc::unbounded_channel(), watch::Sender::new(false));
        let relay = Relay {
            node: events.node,
            channel,
            adoption,
            subtree: subtree.clone(),
            output_credits: output_credits.clone(),
            daemon: Some(daemon),
            has_failed: has_failed.subscribe(),
        };
        let relay = spawn_local(relay.run(event_queue));
        Ok(Self { inputs, relay, subtree, output_credits, has_failed })
    }

    pub fn create_output_forwarder(&self, events: EventSender) -> OutputForwarder {
        OutputForwarder { events, credits: self.output_credits.clone() }
    }

    /// Returns the next input, or `None` if the channel has closed and will not be replaced. This is
    /// cancel safe.
    pub async fn receive_input(&mut self) -> Option<UplinkInput> {
        self.inputs.recv().await
    }

    /// Returns the processes that carry the channels to the subtree.
    pub fn list_subtree_pids(&self) -> Vec<Pid> {
        self.subtree.list_pids()
    }

    /// Closes the channels to the subtree, because this node has failed. `ends_job` says that no node
    /// of the subtree can continue either.
    pub fn handle_failure(&self, ends_job: bool) {
        self.has_failed.send_replace(true);
        if ends_job { self.subtree.disconnect_all() } else { self.subtree.release_children() }
    }

    /// Waits until the last output and the subtree's last events are sent, or the channel has closed.
    pub async fn flush(mut self) {
        let launcher_closed = async {
            while self.inputs.recv().await.is_some() {}
            // Long enough for each child channel to terminate its process.
            sleep(4 * CLOSE_TIMEOUT).await;
        };
        select! {
            _ = self.relay => {}
            () = launcher_closed => {}
        }
    }
}
