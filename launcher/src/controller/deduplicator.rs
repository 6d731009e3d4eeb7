//! Suppresses messages that many nodes or ranks send identically.

use std::collections::{HashMap, HashSet};

use wireup_protocol::collective::Digest;
use wireup_types::{NodeId, limits};

#[derive(Default)]
pub struct MessageDeduplicator {
    /// The node that first sent each notice.
    first_senders: HashMap<String, NodeId>,
    /// The topics of the ranks' messages that have been printed.
    topics: HashSet<Digest>,
}

impl MessageDeduplicator {
    /// Records a notice, and returns whether to print it: no other node has sent the same `text`.
    pub fn record_notice(&mut self, node: NodeId, text: &str) -> bool {
        const MAX_NOTICES: usize = 1024;
        let first_sender = self.first_senders.get(text).copied();
        if first_sender.is_none() && self.first_senders.len() < MAX_NOTICES {
            self.first_senders.insert(text.to_owned(), node);
        }
        first_sender.is_none_or(|sender| sender == node)
    }

    /// Records a rank's message on `topic`, and returns whether it is the first.
    pub fn record_topic(&mut self, topic: String) -> bool {
        let topic = Digest::of(&topic);
        match self.topics.len() < limits::LOG_TOPICS {
            true => self.topics.insert(topic),
            false => !self.topics.contains(&topic),
        }
    }
}

#[test]
fn record_topic_does_not_suppress_topics_beyond_the_limit() {
    let mut deduplicator = MessageDeduplicator::default();
    assert!((0..=limits::LOG_TOPICS).all(|topic| deduplicator.record_topic(topic.to_string())));
    assert!(!deduplicator.record_topic("0".into()));
    assert!(deduplicator.record_topic(limits::LOG_TOPICS.to_string()));
}
