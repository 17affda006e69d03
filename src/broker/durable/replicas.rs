//! The durables and queues that the bus keeps, as the broker uses them.

use std::sync::Arc;

use super::answer::Answer;
use super::joining::Joining;
use crate::broker::feed::Feed;
use crate::broker::record::Message;
use crate::broker::refusal::Refusal;
use crate::broker::report::Retried;
use crate::clock::Millis;
use crate::store::journal::{Definition, DurableInfo, Stats};

/// Those that say so wait for the bus, and must be called off the routing threads.
pub trait Replicas: Send + Sync {
    /// Whether every subject of `pattern` is replicated.
    fn covers(&self, pattern: &[u8]) -> bool;

    fn overlaps(&self, pattern: &[u8]) -> bool;

    /// Why nothing can be replicated just now.
    fn problem(&self) -> Option<String>;

    /// Refuses a message that is known not to get through.
    fn admit(&self, message: &Message<'_>) -> Result<(), Refusal>;

    /// Stores a message that was admitted, and tells `answer` how that went.
    fn store(&self, message: Message<'_>, answer: Arc<Answer>, now: Millis);

    /// Whether so much is on its way that publishers should wait.
    fn is_behind(&self) -> bool;

    /// A refusal comes later, through the subscriber.
    fn attach(&self, joining: Joining) -> Box<dyn Feed>;

    /// As far as this node has heard.
    fn find(&self, name: &str) -> Option<Definition>;

    fn make_temporary_queue(&self, subject: &str);

    fn delete_soon(&self, name: &str);

    /// Whether it is known to have been deleted, or is about to be.
    fn has_gone(&self, name: &str) -> bool;

    /// Waits. With `unless_in_use`, one that has a member on any node is refused.
    fn delete(&self, name: &str, unless_in_use: bool) -> Result<(), Refusal>;

    /// Waits. While the bus does not answer, these are the last that it gave.
    fn describe_all(&self) -> Vec<DurableInfo>;

    /// Waits, and moves dead letters back.
    fn retry(&self, from: Option<&str>) -> Result<Retried, Refusal>;

    fn stats(&self) -> Stats;
}
