//! Testing an expression on images and messages.
//!
//! No filter remembers which subjects it admits. It tests the image after a change, and also the
//! one before if the change touched a field that the test read. Each field is read once for all,
//! and a value that is out of an expression's [`Bound`] saves both tests.

use std::cell::{Cell, OnceCell};
use std::hash::BuildHasher;
use std::sync::LazyLock;

use foldhash::fast::RandomState;
use smallvec::SmallVec;

use super::transition::{Cause, Stored, Transition};
use crate::market::dictionary::Dictionary;
use crate::market::expression::{Bound, Expression, Scalar};
use crate::market::field::Fields;
use crate::short;

/// Names whose values are kept for one change. Further ones are read each time.
const KEPT_READINGS: usize = 64;

#[derive(Debug)]
pub struct Filter {
    /// With the fingerprint of its term, which is read like a name.
    bound: Option<(Fingerprint, Bound)>,
    /// Those of the expression's names, in their order.
    fingerprints: SmallVec<[Fingerprint; 2]>,
    expression: Expression,
}

impl PartialEq for Filter {
    fn eq(&self, other: &Self) -> bool {
        self.expression == other.expression
    }
}

impl Eq for Filter {}

/// Stands for a name, and is quick to compare: both its ends, which are all of a short name, and a
/// hash of the whole that no client can foresee.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Fingerprint {
    ends: [u64; 2],
    hash: u64,
}

impl Fingerprint {
    fn of(name: &str) -> Self {
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::default);
        Self { ends: short::ends(name.as_bytes()), hash: HASHER.hash_one(name) }
    }
}

#[derive(Clone, Copy)]
struct Reading<'a> {
    name: Fingerprint,
    now: Scalar<'a>,
    /// `None` if the change left it alone.
    before: Option<Scalar<'a>>,
    /// Its values before and now, for a [`Bound`].
    measures: [f64; 2],
}

impl<'a> Reading<'a> {
    fn new(name: Fingerprint, now: Scalar<'a>, before: Option<Scalar<'a>>) -> Self {
        Self { name, now, before, measures: [before.unwrap_or(now), now].map(Bound::measure) }
    }
}

/// The values that filters have read of one change, by the hash of their names.
#[derive(Default)]
pub struct Readings<'a>(OnceCell<Box<[OnceCell<Reading<'a>>; KEPT_READINGS]>>);

impl<'a> Readings<'a> {
    #[inline(always)]
    fn with<T>(
        &self,
        name: &Fingerprint,
        read: impl Fn() -> Reading<'a>,
        take: impl FnOnce(&Reading<'a>) -> T,
    ) -> T {
        let first = self.0.get().and_then(|table| table[name.hash as usize % KEPT_READINGS].get());
        match first {
            Some(reading) if reading.name == *name => take(reading),
            _ => take(&self.search(name, &read)),
        }
    }

    #[inline(never)]
    fn search(&self, name: &Fingerprint, read: &dyn Fn() -> Reading<'a>) -> Reading<'a> {
        let table = self.0.get_or_init(|| Box::new([const { OnceCell::new() }; KEPT_READINGS]));
        let (early, late) = table.split_at(name.hash as usize % KEPT_READINGS);
        let mut readings = late.iter().chain(early).map(|slot| slot.get_or_init(read));
        readings.find(|reading| reading.name == *name).copied().unwrap_or_else(read)
    }
}

/// A name's value in an image, as the image is served.
fn image_value<'a>(image: &Stored<'a>, name: &str, dictionary: &'a Dictionary) -> Scalar<'a> {
    match name {
        "MdSeqNum" => image.seq.map_or(Scalar::Null, |seq| Scalar::Number(seq.into())),
        "MdMsgType" => Scalar::Text(image.msg_type().name().unwrap_or_default().as_bytes()),
        _ => {
            let field = dictionary.field_named(image.fields.clone(), name);
            let field = field.filter(|field| image.is_own(field));
            field.map_or(Scalar::Null, |field| Scalar::of_field(&field))
        }
    }
}

impl Filter {
    pub fn new(expression: Expression) -> Self {
        let fingerprints = expression.names().iter().map(|name| Fingerprint::of(name)).collect();
        let name = |bound: Bound| Fingerprint::of(&bound.term.spelling(expression.names()));
        let bound = expression.bound().map(|bound| (name(bound), bound));
        Self { bound, fingerprints, expression }
    }

    pub fn admits_image(&self, image: &Stored<'_>, dictionary: &Dictionary) -> bool {
        self.expression.matches(|name| image_value(image, name, dictionary))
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
        self.expression.matches_numbered(|number| {
            let read = || {
                let name = &self.expression.names()[number];
                let text =
                    || header(name).map_or(Scalar::Null, |text| Scalar::Text(text.as_bytes()));
                let field = dictionary.field_named(fields.clone(), name);
                let now = field.map_or_else(text, |field| Scalar::of_field(&field));
                Reading::new(self.fingerprints[number], now, None)
            };
            readings.with(&self.fingerprints[number], read, |reading| reading.now)
        })
    }

    /// Whether the subject was admitted before a change, and whether it is after.
    #[inline]
    pub fn admits_around<'a>(
        &self,
        change: &Transition<'a>,
        readings: &Readings<'a>,
    ) -> (bool, bool) {
        let is_out_of_bounds = self.bound.as_ref().is_some_and(|named @ (name, bound)| {
            let is_out =
                |reading: &Reading<'a>| reading.measures.iter().all(|&it| bound.excludes(it));
            readings.with(name, || self.read_term(named, change), is_out)
        });
        if is_out_of_bounds { (false, false) } else { self.test_around(change, readings) }
    }

    #[inline(never)]
    fn test_around<'a>(&self, change: &Transition<'a>, readings: &Readings<'a>) -> (bool, bool) {
        let is_touched = Cell::new(false);
        let admits_after = self.expression.matches_numbered(|number| {
            readings.with(
                &self.fingerprints[number],
                || self.read(number, change),
                |reading| {
                    is_touched.set(is_touched.get() | reading.before.is_some());
                    reading.now
                },
            )
        });
        // A test that read only what is unchanged went the same way before.
        let admits_before = match is_touched.get() {
            false => admits_after,
            true => self.expression.matches_numbered(|number| {
                let before = |reading: &Reading<'a>| reading.before.unwrap_or(reading.now);
                readings.with(&self.fingerprints[number], || self.read(number, change), before)
            }),
        };
        (admits_before && change.before.is_some(), admits_after && change.after.is_some())
    }

    fn read<'a>(&self, number: usize, change: &Transition<'a>) -> Reading<'a> {
        let name = &self.expression.names()[number];
        let dictionary = change.dictionary;
        let value_in = |image: &Option<Stored<'a>>| {
            image.as_ref().map_or(Scalar::Null, |image| image_value(image, name, dictionary))
        };
        let is_touched = match &change.cause {
            Cause::Merged { fields, .. } => dictionary.field_named(fields.clone(), name).is_some(),
            Cause::Replaced | Cause::Unapplied { .. } => true,
        };
        let before = is_touched.then(|| value_in(&change.before));
        Reading::new(self.fingerprints[number], value_in(&change.after), before)
    }

    fn read_term<'a>(
        &self,
        (name, bound): &(Fingerprint, Bound),
        change: &Transition<'a>,
    ) -> Reading<'a> {
        let is_touched = Cell::new(false);
        let now = bound.term.value(|number| {
            let reading = self.read(number, change);
            is_touched.set(is_touched.get() | reading.before.is_some());
            reading.now
        });
        let value_before = |number| {
            let reading = self.read(number, change);
            reading.before.unwrap_or(reading.now)
        };
        Reading::new(*name, now, is_touched.get().then(|| bound.term.value(value_before)))
    }
}
