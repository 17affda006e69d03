//! What a picture needs of its session.

use crate::broker::options::{Event, Options};
use crate::broker::record::Record;

pub trait Sink {
    fn options(&self) -> &Options;

    fn may_hear(&self, subject: &[u8]) -> bool;

    /// Queues a record, unless the queue is full. The subscriber is then told of a loss.
    fn put(&mut self, record: Record<'_>, persistent: bool) -> bool;

    /// Queues a record for which [`Self::has_room`] was asked.
    fn put_paced(&mut self, record: Record<'_>);

    /// Tells of a loss of this many messages, after all that is queued.
    fn turn_away(&mut self, messages: u64);

    /// Tells an event that is never dropped, after all that is queued.
    fn notify(&mut self, event: Event<'static>);

    /// Notes that `mended` must wait for all that is queued.
    fn note_mending(&mut self);

    fn count_conflated(&mut self);

    /// Whether the subscriber is so far behind that its updates are conflated.
    fn is_behind(&self) -> bool;

    /// Whether the subscriber is near enough to the end of its queue for images to be added.
    fn has_room(&self) -> bool;

    /// Whether more may be kept that cannot be spilled.
    fn has_memory(&self) -> bool;
}
