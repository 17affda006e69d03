//! A change to one subject, as offered to the sessions that look inside messages.

use std::sync::Arc;

use crate::broker::options::Images;
use crate::broker::record::Message;
use crate::cache::{Cache, Decoded, Effect, Image, Outcome, Position, Reason};
use crate::clock::Millis;
use crate::market::Encoding;
use crate::market::dictionary::Dictionary;
use crate::market::header::MsgType;

pub struct Change<'a> {
    pub subject: &'a [u8],
    /// `None` when the broker made the change itself.
    pub message: Option<Message<'a>>,
    pub decoded: Option<&'a Decoded<'a>>,
    pub dictionary: &'a Arc<Dictionary>,
    pub persistent: bool,
    pub cached: Option<Cached<'a>>,
    pub now: Millis,
}

/// What the cache made of it. The shard stays locked while sessions look.
#[derive(Clone, Copy)]
pub struct Cached<'a> {
    pub cache: &'a Cache,
    pub outcome: &'a Outcome,
    pub position: Option<Position>,
    pub image: Option<&'a Image>,
    /// The encoding of the image, also if it has just been removed.
    pub encoding: Option<Encoding>,
}

/// Where a change's subject is in the caches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// No cache takes the subject.
    Uncached,
    /// Its cache has no image of it.
    Absent,
    At(Position),
}

/// The message that stands for a change.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// The published one, converted if need be.
    Message,
    Image,
    /// The published DELETE, or else one that the broker makes.
    Delete,
    /// An update as a view shows it.
    Update,
    /// An image as a view shows it, with the type of the message that changed it.
    Full,
    /// The DELETE of a subject that no longer matches a filter.
    Left,
}

/// What a subscriber that is up to date hears of a change, in this order.
#[derive(Clone, Copy, Default)]
pub struct Telling {
    pub turns_suspect: Option<Reason>,
    pub form: Option<Form>,
    pub recovers: bool,
    /// A view is sent an image because it has none that an update would suit.
    pub is_new_image: bool,
}

impl Telling {
    #[inline]
    pub fn is_nothing(self) -> bool {
        self.form.is_none() && self.turns_suspect.is_none() && !self.recovers
    }
}

/// Whether a message is of a kind that may be merged with its neighbours, with `latest` or without.
pub fn may_conflate(
    message: &Message<'_>,
    decoded: &Decoded<'_>,
    persistent: bool,
    latest: bool,
) -> bool {
    let is_update = match decoded.header.msg_type {
        Some(MsgType::UPDATE | MsgType::QUOTE | MsgType::BOOK_UPDATE) => true,
        Some(MsgType::TRADE) => latest,
        _ => false,
    };
    is_update && !persistent && message.reply.is_empty()
}

impl Change<'_> {
    #[inline]
    pub fn msg_type(&self) -> Option<MsgType> {
        self.decoded?.header.msg_type
    }

    pub fn may_conflate(&self, latest: bool) -> bool {
        let read = self.message.as_ref().zip(self.decoded);
        read.is_some_and(|(message, read)| may_conflate(message, read, self.persistent, latest))
    }

    #[inline]
    pub fn effect(&self) -> Option<Effect> {
        self.cached.map(|cached| cached.outcome.effect)
    }

    #[inline]
    pub fn place(&self) -> Place {
        self.cached
            .map_or(Place::Uncached, |cached| cached.position.map_or(Place::Absent, Place::At))
    }

    /// What a subscriber that takes these `images`, or none, is to hear.
    #[inline]
    pub fn telling(&self, images: Option<Images>) -> Telling {
        let (Some(Cached { outcome, .. }), Some(images)) = (self.cached, images) else {
            let was_held = self.cached.is_some_and(|cached| cached.outcome.was_held);
            let form = self.message.filter(|_| !was_held).map(|_| Form::Message);
            return Telling { form, ..Telling::default() };
        };
        let form = match outcome.effect {
            Effect::Withheld => None,
            Effect::Removed => Some(Form::Delete),
            Effect::Begun => Some(Form::Image),
            Effect::Stored | Effect::Merged if images == Images::Full => Some(Form::Image),
            Effect::Stored | Effect::Merged | Effect::Passed => Some(Form::Message),
        };
        let was_suspect = outcome.suspect_before.is_some();
        Telling {
            turns_suspect: outcome.suspect_after.filter(|_| !was_suspect),
            form,
            recovers: was_suspect && outcome.suspect_after.is_none() && form != Some(Form::Delete),
            is_new_image: false,
        }
    }
}
