//! Conflation for a subscriber that keeps a view in the normal form.
//!
//! Its updates are merged into their net effect. Where its subject's image stands for them instead,
//! the filter is asked when that is served, so entering and leaving the view are conflated too.

use super::Picture;
use super::change::{Cached, Change, Form, Telling};
use super::conflate::{Candidate, Note};
use super::delta::{Update, ViewedUpdate};
use super::owed::Found;
use super::renderings::Renderings;
use super::sink::Sink;
use crate::broker::record::Record;
use crate::cache::Effect;
use crate::clock::millis;

impl<S: Sink> Picture<'_, S> {
    /// Holds a change back, or queues it after all that it must not overtake.
    pub(super) fn conflate_normal(
        &mut self,
        change: &Change<'_>,
        mut telling: Telling,
        made: &mut Renderings,
    ) -> bool {
        let subject = change.subject;
        let Some(Cached { position: Some(at), image, cache, .. }) = change.cached else {
            return self.tell(change, telling, made);
        };
        if let Some(reason) = telling.turns_suspect.take() {
            self.owed.release_delta(subject, self.sink);
            self.put(Record::mark(subject, Some(reason)), false);
        }
        let awaits_image = self.owed.awaits_image(subject, at);
        if !telling.recovers && self.hold_normal(change, telling, made) {
            self.sink.count_conflated();
            if self.owed.awaits_image(subject, at) {
                let is_absent = telling.is_new_image && !awaits_image;
                self.owed.add_note(at, Note { cause: change.msg_type(), is_absent });
            }
            return true;
        }
        if telling.is_nothing() && image.is_some() {
            return true;
        }
        self.owed.release_delta(subject, self.sink);
        let mut accepted = true;
        // The subscriber lacks what the lens takes it to have, so it is sent the subject as it is.
        if awaits_image {
            telling.form = image.is_none().then_some(Form::Delete);
            if let Some(image) = image {
                let note = Note { cause: change.msg_type(), ..self.owed.take_note(at) };
                let found = Found { cache, image, at };
                let options = self.sink.options();
                if let Some(record) = self.owed.catch_up_with(found, note, options, made) {
                    accepted = self.put(record, change.persistent);
                }
                made.clear();
            }
            self.owed.forget_conflated(subject, Some(at));
        }
        accepted & self.tell(change, telling, made)
    }

    fn hold_normal(&mut self, change: &Change<'_>, telling: Telling, made: &Renderings) -> bool {
        let options = self.sink.options();
        let (Some(form), Some(view), Some(decoded), Some(cached)) =
            (telling.form, options.view.as_deref(), change.decoded, change.cached)
        else {
            return false;
        };
        // A new image is held only for a subject that enters the filter. That of a suspect subject
        // may instead end a message in parts, and then the subscriber holds an older one.
        let may_end_parts = telling.is_new_image && cached.outcome.suspect_before.is_some();
        let may_hold = cached.outcome.effect == Effect::Merged
            && change.may_conflate(options.latest)
            && !may_end_parts;
        let Some(image) = cached.image.filter(|_| may_hold) else { return false };
        let viewed = ViewedUpdate { update: &made.update, view, image };
        let update = Update {
            decoded,
            headers: &[],
            dictionary: change.dictionary,
            repeats: cached.outcome.repeats,
            merge_submessages: false,
            viewed: Some(viewed),
        };
        let candidate = Candidate {
            subject: change.subject,
            update,
            image: cached.position,
            needs_image: form != Form::Update,
            is_behind: self.sink.is_behind(),
            has_memory: self.sink.has_memory(),
            now: change.now,
        };
        self.owed.hold(&candidate, options.conflate.map_or(0, millis))
    }
}
