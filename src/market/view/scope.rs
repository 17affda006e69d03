//! What a view takes of an image, and of an update.

use std::sync::Arc;

use super::depth;
use super::filter::{Filter, Readings};
use super::level::{SIDES, market_orders_key, put_level};
use super::transition::Stored;
use super::update::Update;
use crate::market::book::{Book, LevelChange, Side};
use crate::market::dictionary::{Dictionary, MAX_NAME_LEN};
use crate::market::expression::{Dialect, Expression, ExpressionError};
use crate::market::field::{Field, Fields, Key, Type, put_with};
use crate::market::header::{Stamp, Status};
use crate::market::known;

/// Names in a list of fields.
pub const MAX_FIELDS: usize = 1024;
/// Levels on a side. An update may cost a step for each.
pub const MAX_DEPTH: usize = 10_000;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ViewError {
    #[error("fields takes 1 to {MAX_FIELDS} names")]
    FieldCount,
    #[error("a name in fields is empty, or longer than {MAX_NAME_LEN} bytes")]
    FieldName,
    #[error("depth is a number from 1 to {MAX_DEPTH}")]
    Depth,
    #[error("bad expression in where: {0}")]
    Expression(#[from] ExpressionError),
}

/// The default is all of everything.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct View {
    pub(super) filter: Option<Filter>,
    /// Sorted.
    fields: Option<Vec<Box<str>>>,
    depth: Option<usize>,
}

impl View {
    pub fn new(
        fields: Option<&[String]>,
        depth: Option<usize>,
        filter: Option<&str>,
    ) -> Result<Self, ViewError> {
        if depth.is_some_and(|depth| !(1..=MAX_DEPTH).contains(&depth)) {
            return Err(ViewError::Depth);
        }
        let expression = filter.map(|text| Expression::parse(text, Dialect::Market)).transpose()?;
        let fields = fields.map(sorted_names).transpose()?;
        Ok(Self { filter: expression.map(Filter::new), fields, depth })
    }

    /// The view that these ask for, if any. Each of the others implies `normal`.
    pub fn if_asked(
        normal: bool,
        fields: Option<&[String]>,
        depth: Option<usize>,
        filter: Option<&str>,
    ) -> Result<Option<Arc<Self>>, ViewError> {
        let is_asked = normal || fields.is_some() || depth.is_some() || filter.is_some();
        is_asked.then(|| Self::new(fields, depth, filter).map(Arc::new)).transpose()
    }

    pub fn has_filter(&self) -> bool {
        self.filter.is_some()
    }

    /// Whether the subject of this image is in the picture.
    pub fn admits(&self, image: &Stored<'_>, dictionary: &Dictionary) -> bool {
        self.filter.as_ref().is_none_or(|filter| filter.admits_image(image, dictionary))
    }

    /// Tests a message by its fields, and where it lacks one by what `header` finds.
    #[inline]
    pub fn admits_message<'a>(
        &self,
        fields: &Fields<'a>,
        header: impl Fn(&str) -> Option<&'a str>,
        dictionary: &'a Dictionary,
        readings: &Readings<'a>,
    ) -> bool {
        let filter = self.filter.as_ref();
        filter.is_none_or(|filter| filter.admits_message(fields, header, dictionary, readings))
    }

    fn takes(&self, name: &[u8]) -> bool {
        let names = self.fields.as_ref();
        names.is_none_or(|names| names.binary_search_by(|one| one.as_bytes().cmp(name)).is_ok())
    }

    fn takes_field(&self, field: &Field<'_>, dictionary: &Dictionary) -> bool {
        self.fields.is_none() || self.takes(dictionary.name_of(field))
    }

    fn takes_levels(&self) -> bool {
        self.depth.is_some() || self.takes(b"wPriceLevels")
    }

    /// They have no price to rank them by, so a depth leaves them out unless they are named.
    fn takes_market_orders(&self, side: Side) -> bool {
        let name = if side == Side::Bid { b"wBidMarketOrders" } else { b"wAskMarketOrders" };
        self.takes(name) && (self.depth.is_none() || self.fields.is_some())
    }

    /// The most priced levels that an image of `book` can have.
    pub(super) fn most_levels(&self, book: &Book) -> usize {
        self.depth.map_or(book.level_count(), |depth| book.level_count().min(2 * depth))
    }

    /// Appends the packed fields of this view of an image.
    pub fn write_image(&self, image: &Stored<'_>, dictionary: &Dictionary, out: &mut Vec<u8>) {
        let status = image.is_suspect.then_some(Status::POSSIBLY_STALE);
        Stamp { msg_type: Some(image.msg_type()), status, seq: image.seq, count: None }
            .apply(Fields::default(), out);
        for field in image.fields.clone().filter(|field| image.is_own(field)) {
            let is_taken = match field.key.id {
                known::MSG_STATUS => status.is_none(),
                _ => self.takes_field(&field, dictionary),
            };
            if is_taken {
                out.extend_from_slice(field.packed);
            }
        }
        if let Some(book) = image.book {
            self.write_book(book, out);
        }
    }

    fn write_book(&self, book: &Book, out: &mut Vec<u8>) {
        for side in SIDES.into_iter().filter(|&side| self.takes_market_orders(side)) {
            if let Some(orders) = book.market_orders(side) {
                let key = market_orders_key(side);
                put_with(out, key, Type::VECTOR_MSG, |out| put_level(side, orders, true, out));
            }
        }
        if !self.takes_levels() {
            return;
        }
        let is_whole = self.depth.is_none();
        put_with(out, Key::known(known::PRICE_LEVELS), Type::VECTOR_MSG, |out| {
            for side in SIDES {
                let levels = book.levels(side);
                let levels = levels.filter(|level| is_whole || depth::is_visible(&level.summary()));
                for level in levels.take(self.depth.unwrap_or(usize::MAX)) {
                    put_level(side, level, is_whole, out);
                }
            }
        });
    }

    /// Gives `update` this view's share of a message's `fields`. Returns whether they are a reason
    /// to send it.
    pub(super) fn take_fields(
        &self,
        fields: Fields<'_>,
        [before, after]: [&Stored<'_>; 2],
        dictionary: &Dictionary,
        update: &mut Update,
    ) -> bool {
        // Under a depth, a book's update is news only for a level in view or a field that it changes.
        let must_differ = update.has_levels && self.depth.is_some() && self.fields.is_none();
        let mut is_news = self.fields.is_none() && !must_differ;
        for field in fields {
            let is_named = self.takes_field(&field, dictionary);
            if !after.is_own(&field) {
                is_news |= is_named && self.fields.is_some() && field.key.id < known::MSG_STATUS;
                continue;
            }
            if is_named || field.key.id == known::MSG_STATUS {
                // The cache may have merged a sub-message into the one that it held.
                let merged = Some(after).filter(|_| field.kind == Type::MSG);
                let merged = merged.and_then(|image| image.find_same(&field, dictionary));
                update.fields.extend_from_slice(merged.unwrap_or(field).packed);
            }
            is_news =
                is_news || (is_named && (!must_differ || differs(&field, before, dictionary)));
        }
        is_news
    }

    /// Gives `update` this view's share of what a message did to `book`.
    pub(super) fn take_levels(&self, book: &Book, changes: &[LevelChange], update: &mut Update) {
        update.has_levels = self.takes_levels();
        let is_taken = |change: &&LevelChange| match change.is_market {
            true => self.takes_market_orders(change.side),
            false => update.has_levels && self.depth.is_none(),
        };
        let real = changes.iter().filter(|change| change.before.or(change.after).is_some());
        update.levels.extend(real.filter(is_taken).cloned());
        if let Some(depth) = self.depth {
            for side in SIDES {
                depth::put_changes(book, side, depth, changes, &mut update.levels);
            }
        }
    }
}

fn sorted_names(names: &[String]) -> Result<Vec<Box<str>>, ViewError> {
    if !(1..=MAX_FIELDS).contains(&names.len()) {
        return Err(ViewError::FieldCount);
    }
    if names.iter().any(|name| !(1..=MAX_NAME_LEN).contains(&name.len())) {
        return Err(ViewError::FieldName);
    }
    let mut names: Vec<Box<str>> = names.iter().map(|name| name.as_str().into()).collect();
    names.sort_unstable();
    names.dedup();
    Ok(names)
}

/// Whether a field changes an image. A time stamp does not count: every update has a new one.
fn differs(field: &Field<'_>, image: &Stored<'_>, dictionary: &Dictionary) -> bool {
    let is_time = field.kind == Type::TIME || dictionary.name_of(field).ends_with(b"Time");
    let old = || image.find_same(field, dictionary);
    !is_time && old().is_none_or(|old| (old.kind, old.bytes) != (field.kind, field.bytes))
}
