//! Adding a change to its cache's history, while its shard is locked.

use crate::broker::picture::{Change, Form, Renderings};
use crate::cache::{Decision, Effect, Outcome};
use crate::clock::{self, Micros};
use crate::store::history::{Entry, History, Kind, Marks};

/// Gives all changes of one batch the same time, so that the clock is read once.
#[derive(Default)]
pub struct Recorder {
    time: Option<Micros>,
}

impl Recorder {
    /// Records what an `image` subscriber is told. `decision` is the plug-in's, if it was asked.
    #[inline]
    pub fn record(
        &mut self,
        history: &History,
        change: &Change<'_>,
        decision: Option<Decision>,
        made: &mut Renderings,
    ) {
        let Some(cached) = change.cached else { return };
        let Outcome { effect, suspect_before, suspect_after, .. } = *cached.outcome;
        let mut message = change.message.unwrap_or_default();
        let kind = match effect {
            Effect::Merged if decision == Some(Decision::Store) => Kind::Part,
            Effect::Merged => Kind::Merged,
            Effect::Stored => Kind::Stored,
            Effect::Passed => Kind::Passed,
            Effect::Removed => {
                made.clear();
                message = made.record(change, Form::Delete, None, None).message;
                Kind::Removed
            }
            Effect::Begun => {
                let Some(image) = cached.image else { return };
                made.clear();
                image.save(change.dictionary, &mut made.packed, &mut made.payloads);
                (message.headers, message.payload) = (&[], &made.payloads);
                Kind::Image
            }
            Effect::Withheld if suspect_before == suspect_after => return,
            Effect::Withheld => {
                message = Default::default();
                Kind::Mark
            }
        };
        history.queue.push(Entry {
            marks: Marks::new(
                suspect_before.is_some(),
                suspect_after.map_or(0, |reason| reason as u8),
            ),
            time: *self.time.get_or_insert_with(clock::micros),
            headers: message.headers,
            ..Entry::new(kind, change.subject, message.payload)
        });
    }
}
