//! Merging a delta's fields into an image: each replaces the field with its id, or is appended.

use std::cell::RefCell;
use std::ops::Range;

use super::field::{Fields, Type, alike_len, put};
use super::known;

/// Where a merge left its result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Merged {
    /// Every value had the size of the one that it replaced.
    InPlace,
    /// The result is in the spare buffer, with this many fields.
    Rebuilt { fields: usize },
}

const FOUND: u32 = 1 << 31;

thread_local! {
    /// By field id: one more than the field's offset in the delta being merged, and the `FOUND`
    /// bit. With it a merge is one pass over each side, whatever order their fields are in.
    /// All zero between merges.
    static OFFSETS: RefCell<Vec<u32>> = RefCell::new(vec![0; 1 << 16]);
}

/// Merges `delta` into `image`, leaving out the ids in `skipped` and the fields that belong to one
/// message alone. With `recursive`, sub-messages are merged too and not replaced.
#[inline]
pub fn merge(
    image: &mut [u8],
    delta: Fields<'_>,
    skipped: Range<u16>,
    recursive: bool,
    spare: &mut Vec<u8>,
) -> Merged {
    let wanted = |id| !known::PER_MESSAGE.contains(&id) && !skipped.contains(&id);
    merge_wanted(wanted, image, delta, recursive, spare)
}

/// The usual merge, done quickly: the delta's fields are all in the image, in the same order.
///
/// The image is `buffer[..*len]`, has no id twice, and is searched from the field at `from`.
/// Returns the offset of the first field replaced. After `None`, some may have been replaced, and
/// [`merge`] gives the same result as if none had.
#[inline(always)]
pub fn overwrite_in_order(
    buffer: &mut [u8],
    len: &mut usize,
    from: usize,
    delta: Fields<'_>,
    skipped: Range<u16>,
) -> Option<usize> {
    let wanted = |id| !known::PER_MESSAGE.contains(&id) && !skipped.contains(&id);
    let (mut at, mut first, mut delta) = (from, None, delta.as_bytes());
    while let Some(new) = Fields::new(delta).next() {
        if !wanted(new.key.id) {
            delta = &delta[new.packed.len()..];
            continue;
        }
        let old_len = loop {
            let old = Fields::new(&buffer[at..*len]).next()?;
            if old.key.id == new.key.id {
                break old.packed.len();
            }
            at += old.packed.len();
        };
        let end = at + new.packed.len();
        if old_len != new.packed.len() {
            let new_len =
                Some(*len - old_len + new.packed.len()).filter(|&len| len <= buffer.len())?;
            buffer.copy_within(at + old_len..*len, end);
            *len = new_len;
        }
        // The fields that follow usually lie just as in the image, and are copied along.
        let alike = alike_len(&delta[new.packed.len()..], &buffer[end..*len], wanted);
        let (replacing, rest) = delta.split_at(new.packed.len() + alike);
        (first, delta) = (first.or(Some(at)), rest);
        at = crate::short::copy_at(buffer, at, replacing);
    }
    Some(first.unwrap_or(from))
}

/// The number of fields, and whether an id is among them twice.
pub fn count(fields: Fields<'_>) -> (usize, bool) {
    OFFSETS.with_borrow_mut(|seen| {
        let count = fields.clone().map(|field| seen[usize::from(field.key.id)] = 1).count();
        let distinct =
            fields.filter(|field| std::mem::take(&mut seen[usize::from(field.key.id)]) == 1);
        (count, distinct.count() < count)
    })
}

/// [`merge`] for an image that owns its buffer.
pub fn merge_owned(image: &mut Vec<u8>, delta: Fields<'_>, recursive: bool) {
    let mut spare = Vec::new();
    if merge(image, delta, 0..0, recursive, &mut spare) != Merged::InPlace {
        *image = spare;
    }
}

fn merge_wanted(
    wanted: impl Fn(u16) -> bool,
    image: &mut [u8],
    delta: Fields<'_>,
    recursive: bool,
    spare: &mut Vec<u8>,
) -> Merged {
    let completed;
    let mut delta = delta.as_bytes();
    if recursive && Fields::new(delta).any(|field| field.kind == Type::MSG) {
        completed = complete_submessages(Fields::new(image), Fields::new(delta));
        delta = &completed;
    }
    OFFSETS.with_borrow_mut(|offsets| {
        let offsets = offsets.first_chunk_mut().expect("there is a slot for every id");
        let mut at = 0;
        for field in Fields::new(delta) {
            if wanted(field.key.id) {
                offsets[usize::from(field.key.id)] = at as u32 + 1;
            }
            at += field.packed.len();
        }
        replace_and_append(image, delta, offsets, spare)
    })
}

#[inline]
fn replace_and_append(
    image: &mut [u8],
    delta: &[u8],
    offsets: &mut [u32; 1 << 16],
    spare: &mut Vec<u8>,
) -> Merged {
    let newest = |slot: u32| {
        let field = Fields::new(&delta[(slot & !FOUND) as usize - 1..]).next();
        field.map_or(&[][..], |field| field.packed)
    };
    spare.clear();
    // `image[..copied]` is in `spare`, which stays empty until some value changes its size.
    let (mut at, mut copied, mut fields) = (0, 0, 0);
    while let Some(old) = Fields::new(&image[at..]).next() {
        let (slot, end) = (&mut offsets[usize::from(old.key.id)], at + old.packed.len());
        if *slot != 0 {
            *slot |= FOUND;
            let new = newest(*slot);
            if new.len() == end - at {
                crate::short::copy(&mut image[at..end], new);
            } else {
                spare.extend_from_slice(&image[copied..at]);
                spare.extend_from_slice(new);
                copied = end;
            }
        }
        (at, fields) = (end, fields + 1);
    }
    for field in Fields::new(delta) {
        let slot = std::mem::take(&mut offsets[usize::from(field.key.id)]);
        if slot != 0 && slot & FOUND == 0 {
            spare.extend_from_slice(&image[copied..]);
            spare.extend_from_slice(newest(slot));
            (copied, fields) = (image.len(), fields + 1);
        }
    }
    if spare.is_empty() {
        return Merged::InPlace;
    }
    spare.extend_from_slice(&image[copied..]);
    Merged::Rebuilt { fields }
}

/// `delta` with each sub-message merged into the image's, so that it can replace it.
fn complete_submessages(image: Fields<'_>, delta: Fields<'_>) -> Vec<u8> {
    let messages = image.filter(|field| field.kind == Type::MSG);
    let stored: foldhash::HashMap<u16, &[u8]> =
        messages.map(|field| (field.key.id, field.bytes)).collect();
    let (mut completed, mut spare) = (Vec::new(), Vec::new());
    for field in delta {
        let Some(old) = stored.get(&field.key.id).filter(|_| field.kind == Type::MSG) else {
            completed.extend_from_slice(field.packed);
            continue;
        };
        let mut old = old.to_vec();
        let merged = merge_wanted(|_| true, &mut old, Fields::new(field.bytes), true, &mut spare);
        let bytes = if merged == Merged::InPlace { &old } else { &spare };
        put(&mut completed, field.key, Type::MSG, bytes);
    }
    completed
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Map, Value};

    use super::super::dictionary::Dictionary;
    use super::super::testing::{pack, unpack};
    use super::*;

    fn object() -> impl Strategy<Value = Value> {
        let object_of = |values| {
            prop::collection::vec(("[a-h]", values), 0..7)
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

    proptest! {
        #![proptest_config(crate::seeded(128))]
        #[test]
        fn merging_equals_a_plain_map_in_values_and_order(
            mut expected in object(),
            deltas in prop::collection::vec(object(), 1..5),
            recursive: bool,
        ) {
            let dictionary = Dictionary::standard();
            let mut image = pack(&expected, &dictionary);
            for delta in &deltas {
                let (mut buffer, mut len) = ([&image[..], &[0; 100]].concat(), image.len());
                if !recursive {
                    let packed = pack(delta, &dictionary);
                    let quick = overwrite_in_order(&mut buffer, &mut len, 0, Fields::new(&packed), 0..0);
                    image = buffer[..len].to_vec();
                    merge_owned(&mut image, Fields::new(&packed), false);
                    prop_assert!(quick.is_none() || image == buffer[..len]);
                }
                merge_owned(&mut image, Fields::new(&pack(delta, &dictionary)), recursive);
                model(&mut expected, delta, recursive);
                prop_assert_eq!(unpack(&image, &dictionary).to_string(), expected.to_string());
            }
        }
    }
}
