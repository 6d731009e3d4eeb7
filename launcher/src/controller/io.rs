//! The inputs and outputs of the job controller.

use std::{collections::VecDeque, io};

use bytes::Bytes;
use wireup_protocol::{
    client::Event,
    failure_detector::EvictionReason,
    host::{AgentCommand, HostRequestId},
    tool::{JobStatus, ToolCommand, ToolMessage},
};
use wireup_types::{JobId, NodeId, ProcId};

use crate::{
    channel::{CommandEnvelope, NodeCommand, NodeEvent, Stream},
    format::format_count,
};

/// The most bytes of the nodes' log records that wait for standard error.
const MAX_PENDING_LOG_BYTES: usize = 16 << 20;

/// An input of the controller.
#[derive(Debug)]
pub enum ControllerEvent {
    Node(NodeId, NodeEvent),
    /// Every launch channel has closed, so no [`Self::Node`] follows.
    AllNodesClosed,
    Signal(SignalAction),
    /// A chunk of standard input, empty at end of file.
    Input(Bytes),
    /// The console has processed one [`ConsoleItem`]: this many bytes of this node's output, or
    /// `None` for any other item.
    ConsoleWritten(Option<(NodeId, usize)>),
    /// Writing the ranks' output failed.
    OutputFailed(io::Error),
    /// A tool requests the job's status. Answered by [`ControllerOutput::JobStatus`].
    StatusQuery,
    /// A tool's command. Answered by [`ControllerOutput::ToolResponse`].
    Tool(HostRequestId, ToolCommand),
    /// The failure detector has evicted a node.
    Evicted(NodeId, EvictionReason),
    /// A node's heartbeats have been missing for the node timeout (true), or have resumed (false).
    HeartbeatSilence(NodeId, bool),
    /// The failure detector has stopped, with this message.
    DetectorFailed(String),
}

/// What a signal to the launcher requests.
#[derive(Clone, Copy, Debug)]
pub enum SignalAction {
    Terminate(i32),
    Forward(i32),
    Suspend,
    Resume,
}

/// An action that the controller's driver must perform.
#[derive(Debug)]
pub enum ControllerOutput {
    Send(CommandEnvelope),
    /// Close every launch channel.
    DisconnectAll,
    /// Write this item, and answer with [`ControllerEvent::ConsoleWritten`].
    Console(ConsoleItem),
    /// Read one more chunk of standard input.
    ReadInput,
    /// Make the failure detector watch these nodes.
    WatchNodes(Vec<NodeId>),
    /// Make the failure detector declare this node lost.
    DeclareLost(NodeId, String),
    /// Answer all pending status queries. `None` means that no node can report the status.
    JobStatus(Option<Box<JobStatus>>),
    /// Answer a tool's command.
    ToolResponse(HostRequestId, ToolMessage),
    /// Raise this event in every tool.
    ToolEvent(Event),
    /// Tools can no longer name these namespaces.
    JobsExpired(Vec<JobId>),
    /// Stop the launcher's own process until it receives SIGCONT.
    StopProcess,
}

/// Something to write to standard output or standard error.
#[derive(Debug)]
pub enum ConsoleItem {
    /// Output of a rank on a node.
    RankOutput(NodeId, ProcId, Stream, Bytes),
    /// Text for standard error, written verbatim.
    Text(String),
    /// A line that a terminal shows until the next item is written. An empty one only erases.
    Progress(String),
}

/// Prefixes each line of `text` with the program's name, and terminates it.
pub fn format_message(text: &str) -> String {
    text.lines().map(|line| format!("wireup: {line}\n")).collect()
}

/// Formats a log record of a process on `host` for standard error.
pub fn format_log_record(host: &str, record: &str) -> String {
    record.lines().map(|line| format!("wireup: {host}: {line}\n")).collect()
}

/// The outputs that the driver has not yet taken.
#[derive(Default)]
pub struct OutputQueue {
    outputs: VecDeque<ControllerOutput>,
    /// For each console item that has not been acknowledged, its size if it is a log record.
    pending_writes: VecDeque<usize>,
    pending_log_bytes: usize,
    dropped_log_count: u64,
}

impl OutputQueue {
    pub fn push(&mut self, output: ControllerOutput) {
        self.pending_writes.extend(matches!(output, ControllerOutput::Console(_)).then_some(0));
        self.outputs.push_back(output);
    }

    pub fn pop(&mut self) -> Option<ControllerOutput> {
        self.outputs.pop_front()
    }

    pub fn send(&mut self, node: NodeId, command: NodeCommand) {
        self.push(ControllerOutput::Send(CommandEnvelope::new(Some(node), command)));
    }

    pub fn broadcast(&mut self, command: NodeCommand) {
        self.push(ControllerOutput::Send(CommandEnvelope::new(None, command)));
    }

    pub fn broadcast_to_agents(&mut self, command: AgentCommand) {
        self.broadcast(NodeCommand::Agent(command));
    }

    pub fn write(&mut self, item: ConsoleItem) {
        self.push(ControllerOutput::Console(item));
    }

    /// Writes a message of the launcher to standard error.
    pub fn print_message(&mut self, text: &str) {
        self.write(ConsoleItem::Text(format_message(text)));
    }

    /// Writes a log record of a process on `host`, unless the reader is far behind. Log records have
    /// no flow control, because a process that waited for its log would count as unresponsive.
    pub fn write_log_record(&mut self, host: &str, record: &str) {
        if self.pending_log_bytes >= MAX_PENDING_LOG_BYTES {
            self.dropped_log_count += 1;
            return;
        }
        let text = format_log_record(host, record);
        self.pending_log_bytes += text.len();
        self.pending_writes.push_back(text.len());
        self.outputs.push_back(ControllerOutput::Console(ConsoleItem::Text(text)));
    }

    pub fn acknowledge_write(&mut self) {
        self.pending_log_bytes -= self.pending_writes.pop_front().expect("a write is pending");
        if self.pending_log_bytes == 0 && self.dropped_log_count > 0 {
            let lines = format_count(std::mem::take(&mut self.dropped_log_count), "log line");
            self.print_message(&format!("dropped {lines}: standard error is read too slowly"));
        }
    }

    pub fn is_console_idle(&self) -> bool {
        self.pending_writes.is_empty()
    }
}

#[test]
fn write_log_record_drops_and_counts_records_beyond_the_limit() {
    let (mut outputs, record) = (OutputQueue::default(), "x".repeat(MAX_PENDING_LOG_BYTES / 2));
    (0..5).for_each(|_| outputs.write_log_record("host", &record));
    assert_eq!(std::iter::from_fn(|| outputs.pop()).count(), 2);
    (0..2).for_each(|_| outputs.acknowledge_write());
    let Some(ControllerOutput::Console(ConsoleItem::Text(text))) = outputs.pop() else { panic!() };
    assert_eq!(text, "wireup: dropped 3 log lines: standard error is read too slowly\n");
}
