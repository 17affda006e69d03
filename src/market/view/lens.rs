//! What a change to an image means to those who hold a view of it.
//!
//! They all hold the same, so a lens is shown each change once, however many they are. Where it
//! leaves updates out, it gives a joiner the image under the number that the others last had.
//! That is as true, since nothing in view has changed, and the next update then suits them all.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use foldhash::HashMap;
use parking_lot::Mutex;

use super::filter::Readings;
use super::scope::View;
use super::transition::{Cause, Stored, Transition};
use super::update::Update;
use crate::market::field::Fields;
use crate::market::header::{Header, MsgType, Stamp, Status};
use crate::market::known;

/// What is to be sent for a change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shown {
    Nothing,
    Image,
    Update,
    /// The image has gone.
    Removed,
    /// The image no longer matches the filter.
    Left,
}

/// How the readers' picture of a subject lags the cache's image.
#[derive(Clone, Copy)]
enum Lag {
    /// Updates that stand for `count` numbers were left out, after the one numbered `seq`.
    Numbers { seq: Option<u64>, count: u32 },
    /// They may hold the subject, and have been sent nothing of a message in parts.
    Parts,
}

pub struct Lens {
    view: Arc<View>,
    /// By the number that the caller gives a subject. Most subjects have none.
    lags: Mutex<HashMap<u64, Lag>>,
    /// The length of `lags`. One subject's changes are shown in turn, so each sees its own entry.
    lagging: AtomicUsize,
    /// The memory that `lags` takes, and whether it may take more.
    bytes: AtomicUsize,
    may_grow: AtomicBool,
    /// Every update is sent as the image, which needs no count.
    sends_images: bool,
}

impl Lens {
    pub fn new(view: Arc<View>, sends_images: bool) -> Self {
        Self {
            view,
            lags: Mutex::default(),
            lagging: AtomicUsize::new(0),
            bytes: AtomicUsize::new(0),
            may_grow: AtomicBool::new(true),
            sends_images,
        }
    }

    pub fn view(&self) -> &View {
        &self.view
    }

    /// An estimate of the memory that it has taken for subjects.
    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    /// While it may not grow, it shows the changes that it would have had to remember leaving out.
    pub fn set_may_grow(&self, may_grow: bool) {
        self.may_grow.store(may_grow, Relaxed);
    }

    pub fn may_grow(&self) -> bool {
        self.may_grow.load(Relaxed)
    }

    /// `image` under the number that the readers last had of it.
    pub fn as_told<'a>(&self, subject: u64, image: Stored<'a>) -> Stored<'a> {
        match self.edit(subject, |lag| *lag) {
            Some(Lag::Numbers { seq, .. }) => Stored { seq, ..image },
            Some(Lag::Parts) | None => image,
        }
    }

    /// Takes other numbers for the subjects. One that has none is forgotten.
    pub fn renumber(&self, new_number: impl Fn(u64) -> Option<u64>) {
        let mut lags = self.lags.lock();
        *lags =
            lags.iter().filter_map(|(&subject, &lag)| Some((new_number(subject)?, lag))).collect();
        self.lagging.store(lags.len(), Relaxed);
    }

    fn edit<T>(&self, subject: u64, edit: impl FnOnce(&mut Option<Lag>) -> T) -> T {
        let mut lags = (self.lagging.load(Relaxed) > 0).then(|| self.lags.lock());
        let mut lag = lags.as_mut().and_then(|lags| lags.remove(&subject));
        let result = edit(&mut lag);
        if let Some(lag) = lag {
            lags.get_or_insert_with(|| self.lags.lock()).insert(subject, lag);
        }
        if let Some(lags) = lags {
            self.lagging.store(lags.len(), Relaxed);
            self.bytes.store(lags.capacity() * size_of::<(u64, Lag)>() * 5 / 4, Relaxed);
        }
        result
    }

    /// Looks at a change. `update` is filled in if that is what is to be sent.
    #[inline]
    pub fn show<'a>(
        &self,
        subject: u64,
        change: &Transition<'a>,
        readings: &Readings<'a>,
        update: &mut Update,
    ) -> Shown {
        let (was_in, is_in) = match &self.view.filter {
            Some(filter) => filter.admits_around(change, readings),
            None => (change.before.is_some(), change.after.is_some()),
        };
        let was_in_parts = change.before.as_ref().is_some_and(|image| image.awaits_part);
        if !was_in && !is_in && !was_in_parts {
            return Shown::Nothing;
        }
        self.show_concerned(subject, change, [was_in, is_in], update)
    }

    #[inline(never)]
    fn show_concerned(
        &self,
        subject: u64,
        change: &Transition<'_>,
        [was_in, is_in]: [bool; 2],
        update: &mut Update,
    ) -> Shown {
        let stays = was_in && is_in && !matches!(change.cause, Cause::Replaced);
        if let (true, Some(before), Some(after)) = (stays, &change.before, &change.after)
            && !before.awaits_part
            && !after.awaits_part
        {
            return self.show_update(subject, change, [before, after], update);
        }
        self.edit(subject, |lag| {
            let is_held = lag.take().is_some() || was_in;
            match &change.after {
                Some(after) if after.awaits_part => {
                    *lag = is_held.then_some(Lag::Parts);
                    Shown::Nothing
                }
                _ if is_in => Shown::Image,
                _ if !is_held => Shown::Nothing,
                Some(_) => Shown::Left,
                None => Shown::Removed,
            }
        })
    }

    /// For a subject that was and is in the picture.
    fn show_update(
        &self,
        subject: u64,
        change: &Transition<'_>,
        images @ [before, _]: [&Stored<'_>; 2],
        update: &mut Update,
    ) -> Shown {
        let is_news = self.fill(change, images, update);
        if self.sends_images {
            return if is_news { Shown::Update } else { Shown::Nothing };
        }
        self.edit(subject, |lag| {
            let (seq, count) = match *lag {
                Some(Lag::Numbers { seq, count }) => (seq, count.saturating_add(change.count())),
                Some(Lag::Parts) | None => (before.seq, change.count()),
            };
            let cannot_wait = lag.is_none() && count > 0 && !self.may_grow();
            if cannot_wait && !matches!(change.cause, Cause::Merged { .. }) {
                return Shown::Image;
            }
            let is_sent = is_news || cannot_wait;
            let tells_number = is_sent && update.seq.is_some();
            update.count = if tells_number { count } else { 0 };
            *lag = (!tells_number && count > 0).then_some(Lag::Numbers { seq, count });
            if is_sent { Shown::Update } else { Shown::Nothing }
        })
    }

    /// Makes `update` this view of the change, and returns whether there is a reason to send it.
    fn fill(
        &self,
        change: &Transition<'_>,
        images @ [before, after]: [&Stored<'_>; 2],
        update: &mut Update,
    ) -> bool {
        let Cause::Merged { fields, header, levels } = &change.cause else { return false };
        update.msg_type = Some(update_type(header));
        update.seq = header.seq.filter(|_| header.seq == after.seq);
        update.has_levels = false;
        update.fields.clear();
        update.levels.clear();
        if let Some(book) = after.book.filter(|_| update.msg_type == Some(MsgType::BOOK_UPDATE)) {
            self.view.take_levels(book, levels, update);
        }
        let has_news = self.view.take_fields(fields.clone(), images, change.dictionary, update);
        // An image that was sent while it was suspect says so in a field, which must be put right.
        let recovers = before.is_suspect && !after.is_suspect;
        if recovers && fields.get(known::MSG_STATUS).is_none() {
            let stored = after.fields.get(known::MSG_STATUS).and_then(|field| Status::read(&field));
            Stamp { status: stored.or(Some(Status::OK)), ..Stamp::default() }
                .apply(Fields::default(), &mut update.fields);
        }
        has_news || recovers || !update.levels.is_empty()
    }
}

/// A plug-in may merge a message whose type would tell a reader to do something else, or nothing.
fn update_type(header: &Header) -> MsgType {
    match header.msg_type.filter(|msg_type| msg_type.name().is_some()) {
        Some(msg_type) if msg_type.is_book() => MsgType::BOOK_UPDATE,
        Some(MsgType::DELETE | MsgType::EXPIRE) | None => MsgType::UPDATE,
        Some(msg_type) if msg_type.is_image() => MsgType::UPDATE,
        Some(msg_type) => msg_type,
    }
}
