//! Merging a delta's fields into an image: each replaces the same field there, or is appended.
//!
//! This is the general way, for any two lists. [`super::table`] does the usual merge quickly.

use std::borrow::Cow;
use std::cell::RefCell;
use std::ops::Range;

use foldhash::HashMap;

use super::dictionary::Dictionary;
use super::field::{Field, Fields, Key, Type, put, put_label};
use super::known;

thread_local! {
    /// By field id: one more than the field's place in the image being merged. All zero between
    /// merges. With it a merge is one pass over each side, whatever order their fields are in.
    static PLACES: RefCell<Vec<u32>> = RefCell::new(vec![0; 1 << 16]);
}

/// How a delta is merged.
#[derive(Clone)]
pub struct Rules {
    /// Ids that are left out, besides those of the fields that belong to one message alone.
    pub skipped: Range<u16>,
    /// Whether sub-messages are merged too, and not replaced.
    pub recursive: bool,
}

impl Rules {
    #[inline(always)]
    pub fn takes(&self, id: u16) -> bool {
        !known::PER_MESSAGE.contains(&id) && !self.skipped.contains(&id)
    }
}

/// Appends `image` with `delta` merged into it to `out`. Returns the number of fields.
pub fn merge<'a>(
    image: impl Iterator<Item = Field<'a>>,
    delta: Fields<'a>,
    rules: &Rules,
    dictionary: &'a Dictionary,
    out: &mut Vec<u8>,
) -> usize {
    let delta = delta.filter(|field| rules.takes(field.key.id));
    merge_all(image, delta, rules.recursive, dictionary, out)
}

/// [`merge`] for an image that owns its buffer.
pub fn merge_into(
    image: &mut Vec<u8>,
    delta: Fields<'_>,
    recursive: bool,
    dictionary: &Dictionary,
) {
    let mut merged = Vec::with_capacity(image.len());
    merge(Fields::new(image), delta, &Rules { skipped: 0..0, recursive }, dictionary, &mut merged);
    *image = merged;
}

/// The number of fields, and whether an id is among them twice.
pub fn count(fields: Fields<'_>) -> (usize, bool) {
    PLACES.with_borrow_mut(|seen| {
        let listed = fields.clone().filter(|field| field.key.id != Key::UNLISTED);
        let mut has_duplicates = false;
        let mut count = 0;
        for field in fields {
            count += 1;
            if field.key.id != Key::UNLISTED {
                has_duplicates |= std::mem::replace(&mut seen[usize::from(field.key.id)], 1) == 1;
            }
        }
        listed.for_each(|field| seen[usize::from(field.key.id)] = 0);
        (count, has_duplicates)
    })
}

type Label<'a> = (u16, &'a [u8]);

/// One field of the result.
struct Slot<'a> {
    old: Field<'a>,
    new: Option<Field<'a>>,
    /// The first place that holds the same field, whose `new` counts for this one too.
    first: usize,
    /// What the two spellings of a field outside the dictionary say together, if they differ.
    label: Option<Label<'a>>,
}

fn merge_all<'a>(
    image: impl Iterator<Item = Field<'a>>,
    delta: impl Iterator<Item = Field<'a>>,
    recursive: bool,
    dictionary: &'a Dictionary,
    out: &mut Vec<u8>,
) -> usize {
    let slots = PLACES.with_borrow_mut(|places| {
        let slots = Vec::with_capacity(64);
        let mut matching = Matching { slots, places, labels: None, dictionary };
        image.for_each(|field| matching.push(field));
        delta.for_each(|field| matching.replace_or_push(field));
        matching.slots.iter().for_each(|slot| matching.places[usize::from(slot.old.key.id)] = 0);
        matching.slots
    });
    for slot in &slots {
        let Slot { new: Some(new), label, .. } = slots[slot.first] else {
            crate::short::append(out, slot.old.packed);
            continue;
        };
        let mut value = Cow::Borrowed(new.bytes);
        if recursive && slot.old.kind == Type::MSG && new.kind == Type::MSG {
            let mut merged = Vec::new();
            let (old, new) = (Fields::new(slot.old.bytes), Fields::new(new.bytes));
            merge_all(old, new, true, dictionary, &mut merged);
            value = Cow::Owned(merged);
        }
        let key = match label.map(|(fid, name)| dictionary.start_field(fid, name, out)) {
            Some(Ok(key)) => key,
            _ => put_label(out, &new),
        };
        put(out, key, new.kind, &value);
    }
    slots.len()
}

/// Finds which of an image's fields each of a delta's replaces.
struct Matching<'a, 'p> {
    slots: Vec<Slot<'a>>,
    places: &'p mut [u32],
    /// Made when a field outside the dictionary is not found by its id.
    labels: Option<Labels<'a>>,
    dictionary: &'a Dictionary,
}

/// The places of the fields that are outside the dictionary. Only the image itself says which of
/// their fids goes with which name.
#[derive(Default)]
struct Labels<'a> {
    by_fid: HashMap<u16, usize>,
    /// The first field with a name, and its fid.
    by_name: HashMap<&'a [u8], (usize, u16)>,
}

impl<'a> Labels<'a> {
    /// The field with this fid, else the one with this name unless that has another fid.
    fn find(&self, (fid, name): Label<'_>) -> Option<usize> {
        let named = self.by_name.get(name).filter(|&&(_, its_fid)| fid == 0 || its_fid == 0);
        self.by_fid.get(&fid).or(named.map(|(place, _)| place)).copied()
    }

    fn note(&mut self, (fid, name): Label<'a>, place: usize) {
        if fid != 0 {
            self.by_fid.insert(fid, place);
        }
        if fid == 0 || !name.is_empty() {
            let named = self.by_name.entry(name).or_insert((place, fid));
            if named.0 == place {
                named.1 = named.1.max(fid);
            }
        }
    }
}

impl<'a> Matching<'a, '_> {
    fn place_by_id(&self, key: Key) -> Option<usize> {
        (self.places[usize::from(key.id)] as usize).checked_sub(1)
    }

    fn push(&mut self, field: Field<'a>) {
        let first = self.place_by_id(field.key).unwrap_or(self.slots.len());
        if field.key.id != Key::UNLISTED {
            self.places[usize::from(field.key.id)] = first as u32 + 1;
        }
        self.slots.push(Slot { old: field, new: None, first, label: None });
    }

    fn replace_or_push(&mut self, field: Field<'a>) {
        let place = match self.place_by_id(field.key) {
            Some(place) => Some(self.slots[place].first),
            None if self.dictionary.declares(field.key) => None,
            None => self.place_by_label(&field),
        };
        match place {
            Some(place) => self.slots[place].new = Some(field),
            None => self.push(field),
        }
    }

    #[cold]
    fn place_by_label(&mut self, field: &Field<'a>) -> Option<usize> {
        let Self { slots, labels, dictionary, .. } = self;
        let labels = labels.get_or_insert_with(|| Self::read_labels(slots, dictionary));
        let (fid, name) = dictionary.label(field);
        let found = labels.find((fid, name));
        labels.note((fid, name), found.unwrap_or(slots.len()));
        let slot = &mut slots[found?];
        let (old_fid, old_name) = slot.label.unwrap_or_else(|| dictionary.label(&slot.old));
        let fid = if fid == 0 { old_fid } else { fid };
        slot.label = Some((fid, if name.is_empty() { old_name } else { name }));
        found
    }

    fn read_labels(slots: &mut [Slot<'a>], dictionary: &'a Dictionary) -> Labels<'a> {
        let mut labels = Labels::default();
        for place in 0..slots.len() {
            if !dictionary.declares(slots[place].old.key) {
                let label = dictionary.label(&slots[place].old);
                let first = labels.find(label).unwrap_or(place);
                slots[place].first = first;
                slots[first].new = slots[place].new.or(slots[first].new);
                labels.note(label, first);
            }
        }
        labels
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Map, Value};

    use super::super::testing::{pack, unpack};
    use super::*;

    fn object() -> impl Strategy<Value = Value> {
        let object_of = |values| {
            prop::collection::vec(("[a-f]|w(Bid|Ask)Size", values), 0..7)
                .prop_map(|fields| Value::Object(Map::from_iter(fields)))
        };
        let leaf =
            prop_oneof![(0..2000).prop_map(Value::from), "x{0,3}|y{250,260}".prop_map(Value::from)];
        object_of(leaf.prop_recursive(2, 12, 4, object_of).boxed())
    }

    fn model(image: &mut Value, delta: &Value, recursive: bool) {
        for (name, value) in delta.as_object().unwrap() {
            if recursive && value.is_object() && image[name].is_object() {
                model(&mut image[name], value, true);
            } else {
                image[name] = value.clone();
            }
        }
    }

    /// The labels and values of an image after each of `fields` was merged into it.
    fn merged(fields: &[(u16, &str)], with_keys: bool) -> Vec<(u16, String, u8)> {
        let dictionary = Dictionary::standard();
        let mut image = Vec::new();
        for (&(fid, name), value) in fields.iter().zip(1..) {
            let mut delta = Vec::new();
            if with_keys {
                dictionary.key(fid, name.as_bytes()).unwrap();
            }
            let key = dictionary.start_field(fid, name.as_bytes(), &mut delta).unwrap();
            put(&mut delta, key, Type::U8, &[value]);
            merge_into(&mut image, Fields::new(&delta), false, &dictionary);
        }
        let describe = |field| {
            let (fid, name) = dictionary.label(&field);
            (fid, String::from_utf8_lossy(name).into_owned(), field.bytes[0])
        };
        Fields::new(&image).map(describe).collect()
    }

    #[test]
    fn an_image_pairs_its_own_fids_and_names() {
        for with_keys in [false, true] {
            let one = |fid, value| (fid, "x".to_owned(), value);
            let fields = [(9000, "x"), (0, "x"), (9000, "")];
            assert_eq!(merged(&fields, with_keys), [one(9000, 3)]);
            let fields = [(0, "x"), (9000, "x"), (9000, ""), (9001, "x")];
            assert_eq!(merged(&fields, with_keys), [one(9000, 3), one(9001, 4)]);
            let fields = [(0, "x"), (9000, "")];
            assert_eq!(merged(&fields, with_keys), [one(0, 1), (9000, String::new(), 2)]);
            assert_eq!(merged(&[(0, "wBidPrice"), (237, "x")], with_keys), [one(237, 2)]);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(128))]
        #[test]
        fn merging_equals_a_plain_map_in_values_and_order(
            mut expected in object(),
            deltas in prop::collection::vec((object(), "[a-f]"), 1..5),
            recursive: bool,
        ) {
            let dictionary = Dictionary::standard();
            let mut image = pack(&expected, &dictionary);
            for (delta, learnt) in &deltas {
                dictionary.key(0, learnt.as_bytes()).unwrap();
                let packed = pack(delta, &dictionary);
                merge_into(&mut image, Fields::new(&packed), recursive, &dictionary);
                model(&mut expected, delta, recursive);
                prop_assert_eq!(unpack(&image, &dictionary).to_string(), expected.to_string());
            }
        }
    }
}
