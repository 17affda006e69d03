//! A view's updates of one subject, merged into one that has their net effect.

use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::scope::View;
use super::transition::Stored;
use super::update::Update;
use crate::market::Encoding;
use crate::market::book::{Action, EntryChange, LevelChange, Side};
use crate::market::dictionary::Dictionary;
use crate::market::field::Fields;
use crate::market::header::MsgType;
use crate::market::merge::merge_into;

/// What the header that marks an image adds to its size.
const IMAGE_HEADER_LEN: usize = 40;
/// About what a level or an entry takes in a payload.
const STEP_LEN: usize = 64;

/// A side, and the bits of a price. Market orders have none.
type Place = (Side, Option<u64>);

#[derive(Debug)]
struct NetLevel {
    /// Takes the reader's level away, with its entries, before `change` makes it anew.
    removal: Option<LevelChange>,
    change: LevelChange,
    /// How many entry changes there were when they were last merged.
    merged_entries: usize,
}

#[derive(Debug, Default)]
pub struct Net {
    /// All but the levels.
    update: Update,
    levels: IndexMap<Place, NetLevel, RandomState>,
    /// The entry changes in `levels`.
    entries: usize,
    /// Levels and entries still to be merged before it pays to measure the image again.
    steps_until_measuring: usize,
}

impl Net {
    /// Adds a later update. A merge that holds a trade is a trade, unless it changes a book.
    pub fn merge(&mut self, update: &Update, dictionary: &Dictionary) {
        let net = &mut self.update;
        let mut strongest = [MsgType::BOOK_UPDATE, MsgType::TRADE].into_iter().map(Some);
        let strongest = strongest.find(|&kind| kind == net.msg_type || kind == update.msg_type);
        net.msg_type = strongest.unwrap_or(update.msg_type);
        net.seq = update.seq.or(net.seq);
        net.count = net.count.saturating_add(update.count);
        net.has_levels |= update.has_levels;
        if net.fields.is_empty() {
            net.fields.clone_from(&update.fields);
        } else if !update.fields.is_empty() {
            merge_into(&mut net.fields, Fields::new(&update.fields), false, dictionary);
        }
        update.levels.iter().for_each(|change| self.merge_level(change));
    }

    fn merge_level(&mut self, change: &LevelChange) {
        let Some(level) = change.before.or(change.after) else { return };
        let place = (change.side, (!change.is_market).then_some(level.price.to_bits()));
        let net = self.levels.entry(place).or_insert_with(|| NetLevel {
            removal: None,
            change: LevelChange { after: change.before, entries: Vec::new(), ..change.clone() },
            merged_entries: 0,
        });
        self.entries -= net.change.entries.len();
        net.merge(change);
        self.entries += net.change.entries.len();
        if net.is_void() {
            self.levels.swap_remove(&place);
        }
        let steps = 1 + change.entries.len();
        self.steps_until_measuring = self.steps_until_measuring.saturating_sub(steps);
    }

    /// An estimate of the memory that it takes.
    pub fn bytes(&self) -> usize {
        self.update.fields.capacity()
            + self.levels.capacity() * size_of::<(Place, NetLevel)>()
            + self.entries * 2 * size_of::<EntryChange>()
    }

    /// Appends its packed fields.
    pub fn write(&mut self, out: &mut Vec<u8>) {
        self.levels.values_mut().for_each(NetLevel::merge_entries);
        self.entries = self.levels.values().map(|level| level.change.entries.len()).sum();
        // Deletions come first, so that a reader never holds more levels than its depth.
        let levels = self.levels.values();
        let removals = levels.clone().filter_map(|level| level.removal.as_ref());
        let changes = levels.map(|level| &level.change).filter(|change| !is_idle(change));
        let deletions = changes.clone().filter(|change| change.after.is_none());
        let others = changes.filter(|change| change.after.is_some());
        self.update.write_with(removals.chain(deletions).chain(others), out);
    }

    /// Whether the view of `image` is a smaller payload than this. Finding out takes as long as
    /// writing both, so it is done only if that is likely, and again only after some more merging.
    pub fn exceeds_image(
        &mut self,
        view: &View,
        image: &Stored<'_>,
        encoding: Encoding,
        dictionary: &Dictionary,
    ) -> bool {
        let steps = self.levels.len() + self.entries;
        let is_likely = image.book.is_some_and(|book| steps > view.most_levels(book));
        if !is_likely || self.steps_until_measuring > 0 {
            return false;
        }
        let payload_len = |write: &mut dyn FnMut(&mut Vec<u8>)| {
            let mut packed = Vec::new();
            let mut payload = Vec::new();
            write(&mut packed);
            encoding.encode(Fields::new(&packed), dictionary, &mut payload);
            payload.len()
        };
        let image_len = payload_len(&mut |out| view.write_image(image, dictionary, out));
        let own_len = payload_len(&mut |out| self.write(out));
        let margin = (image_len + IMAGE_HEADER_LEN).saturating_sub(own_len);
        // Each step can close the margin from both ends.
        self.steps_until_measuring = (margin / 2).max(image_len / 8) / STEP_LEN;
        own_len > image_len + IMAGE_HEADER_LEN
    }
}

/// Whether a reader's level is as it would be after the change.
fn is_idle(change: &LevelChange) -> bool {
    change.before == change.after && change.entries.is_empty() && change.time.is_empty()
}

impl NetLevel {
    fn merge(&mut self, later: &LevelChange) {
        let change = &mut self.change;
        if later.after.is_none() {
            change.entries.clear();
            self.merged_entries = 0;
        } else {
            if change.after.is_none() && change.before.is_some_and(|level| level.has_entries) {
                self.removal = Some(change.clone());
                change.before = None;
            }
            change.entries.extend_from_slice(&later.entries);
        }
        change.after = later.after;
        change.time.clone_from(&later.time);
        if change.entries.len() > 2 * self.merged_entries + 8 {
            self.merge_entries();
        }
    }

    fn is_void(&self) -> bool {
        self.removal.is_none() && is_idle(&self.change)
    }

    /// Leaves at most a deletion and one other change for each entry. A position counts on every
    /// change before it, so a level that has one is left as it is.
    fn merge_entries(&mut self) {
        let entries = &mut self.change.entries;
        if entries.len() > 1 && entries.iter().all(|entry| entry.position == 0) {
            let mut merged: Vec<Option<EntryChange>> = Vec::new();
            let mut last_of = HashMap::default();
            for entry in entries.drain(..) {
                let earlier = last_of.get(&entry.id).map(|&at: &usize| &mut merged[at]);
                let Some(earlier) = earlier.filter(|_| entry.action != Action::Add) else {
                    last_of.insert(entry.id.clone(), merged.len());
                    merged.push(Some(entry));
                    continue;
                };
                let is_new = earlier.as_ref().is_some_and(|earlier| earlier.action == Action::Add);
                *earlier = match entry.action {
                    Action::Delete if is_new => None,
                    _ if is_new => Some(EntryChange { action: Action::Add, ..entry }),
                    _ => Some(entry),
                };
            }
            entries.extend(merged.into_iter().flatten());
        }
        self.merged_entries = entries.len();
    }
}
