//! A qpidmsg list on its way to an OpenMAMA program: checked, and given another header where need be,
//! without being decoded. The reserved fids are the same at every site, so no dictionary is needed.

use crate::market::binary::amqp::{Item, Put, code, put_counted};
use crate::market::binary::plain::PlainField;
use crate::market::binary::qpidmsg::{self, elements_per_value, put_field};
use crate::market::dictionary::Dictionary;
use crate::market::field::{Fields, Type};
use crate::market::header::{MsgType, Status};
use crate::market::{self, MAX_DEPTH, known};

pub const MSG_TYPE: u16 = 1;
pub const MSG_STATUS: u16 = 2;
pub const MSG_NUM: u16 = 7;
pub const MSG_TOTAL: u16 = 8;
pub const SEQ_NUM: u16 = 10;
pub const SENDER_ID: u16 = 20;
pub const CONFLATE_COUNT: u16 = 22;
pub const SUBSCRIPTION_TYPE: u16 = 60;
pub const PURPOSE: u16 = 61;
pub const SYMBOL: u16 = 71;
/// OpenMAMA tells a group's members apart by `wIssueSymbol`, or else by `wIndexSymbol`.
const MEMBER_FIDS: [u16; 2] = [305, 293];

/// Qpid Proton numbers a message's values in 16 bits. One with more stops the client for good.
const MAX_VALUES: usize = 65_000;

/// A field to write: its fid and its value.
pub type Stamp<'a> = (u16, Put<'a>);

/// A list of fields in which every length and type has been checked.
#[derive(Clone, Copy)]
pub struct FieldList<'a> {
    list: Item<'a>,
    values: usize,
    /// The first of each field that says what the message is, in the order of [`HEADER_FIDS`].
    header: [Option<u64>; HEADER_FIDS.len()],
}

const HEADER_FIDS: [u16; 7] =
    [MSG_TYPE, MSG_STATUS, MSG_NUM, MSG_TOTAL, SEQ_NUM, SENDER_ID, CONFLATE_COUNT];

#[inline(always)]
fn place_in_header(fid: u16) -> Option<usize> {
    if fid > CONFLATE_COUNT { None } else { HEADER_FIDS.iter().position(|&each| each == fid) }
}

impl<'a> FieldList<'a> {
    pub const EMPTY: Self =
        Self { list: Item { code: code::LIST_EMPTY, body: &[] }, values: 1, header: [None; _] };

    #[inline]
    pub fn check(payload: &'a [u8]) -> Option<Self> {
        let list = qpidmsg::body(payload).ok()?;
        let mut header = [None; _];
        let values = check_message(list, 0, |fid, value| {
            if let Some(place) = place_in_header(fid).filter(|&place| header[place].is_none()) {
                header[place] = number_in(value);
            }
        })?;
        Some(Self { list, values, header })
    }

    /// The value of one of the [`HEADER_FIDS`].
    #[inline(always)]
    pub fn number(&self, fid: u16) -> Option<u64> {
        self.header[place_in_header(fid)?]
    }

    pub fn msg_type(&self) -> Option<MsgType> {
        self.number(MSG_TYPE).map(|code| MsgType(code as u8))
    }

    pub fn status(&self) -> Option<Status> {
        self.number(MSG_STATUS).map(|code| Status(code as u8))
    }

    pub fn is_last_part(&self) -> bool {
        self.number(MSG_NUM).unwrap_or(1) >= self.number(MSG_TOTAL).unwrap_or(0)
    }

    pub fn fits_one_message(&self) -> bool {
        self.values <= MAX_VALUES
    }

    /// Writes the list with `stamps` in place of the fields that have their fids.
    #[inline]
    pub fn write(&self, stamps: &[Stamp], out: &mut Vec<u8>) {
        if stamps.is_empty() {
            return self.list.write(out);
        }
        put_list(out, stamps, fields_of(self.list), |_| 0);
    }

    /// A book's image as parts that each fit a message. Every part has all the small fields, and a
    /// share of the levels, which are the largest vector.
    pub fn write_parts(&self, stamps: &[Stamp], level_count_fid: u16) -> Option<Vec<Vec<u8>>> {
        let (levels_fid, levels, _) =
            fields_of(self.list).max_by_key(|(_, value, _)| value.body.len())?;
        let is_vector = matches!(levels.code, code::ARRAY8 | code::ARRAY32);
        let (code::LIST32, count, mut bodies) = levels.array().ok().filter(|_| is_vector)? else {
            return None;
        };
        let room = MAX_VALUES.checked_sub(self.values - count_value(levels, 0)?)?;
        let (mut shares, mut left) = (Vec::new(), 0);
        for _ in 0..count {
            let level = bodies.body_of(code::LIST32).ok()?;
            let values = count_message(level, 0).filter(|&values| values <= room)?;
            if values > left {
                shares.push(Vec::new());
                left = room;
            }
            left -= values;
            shares.last_mut()?.push(level.body);
        }
        let total = u8::try_from(shares.len()).ok()?;
        let parts = shares.iter().zip(1..=total).map(|(share, number)| {
            let stamps =
                [stamps, &[(MSG_NUM, Put::Ubyte(number)), (MSG_TOTAL, Put::Ubyte(total))]].concat();
            let others = fields_of(self.list)
                .filter(|(fid, ..)| ![levels_fid, level_count_fid].contains(fid));
            let mut part = Vec::new();
            put_list(&mut part, &stamps, others, |out| put_levels(out, levels_fid, share));
            part
        });
        Some(parts.collect())
    }
}

/// The type of a payload in any encoding.
pub fn type_of(payload: &[u8], dictionary: &Dictionary) -> Option<MsgType> {
    if let Ok(list) = qpidmsg::body(payload) {
        return number_in(fields_of(list).find(|(fid, ..)| *fid == MSG_TYPE)?.1)
            .map(|code| MsgType(code as u8));
    }
    let mut packed = Vec::new();
    market::decode(payload, dictionary, &mut packed).ok()?;
    MsgType::read(&Fields::new(&packed).get(known::MSG_TYPE)?)
}

/// The symbol of the group member that a payload in any encoding is about.
pub fn member_of(payload: &[u8], dictionary: &Dictionary) -> Option<Vec<u8>> {
    let mut packed = Vec::new();
    market::decode(payload, dictionary, &mut packed).ok()?;
    let field = |fid| Fields::new(&packed).find(|field| dictionary.fid(field.key) == fid);
    MEMBER_FIDS.into_iter().find_map(field).map(|symbol| symbol.bytes.to_vec())
}

#[inline(always)]
fn number_in(value: Item<'_>) -> Option<u64> {
    value.unsigned().or_else(|| Some(value.signed()? as u64))
}

/// Each field's fid, its value, and the whole of it.
fn fields_of(list: Item<'_>) -> impl Iterator<Item = (u16, Item<'_>, Item<'_>)> {
    list.elements().into_iter().flatten().flatten().filter_map(|field| {
        let [_, fid, value] = field.fields().ok()?;
        Some((fid.bits() as u16, value, field))
    })
}

fn put_list<'a>(
    out: &mut Vec<u8>,
    stamps: &[Stamp],
    fields: impl Iterator<Item = (u16, Item<'a>, Item<'a>)>,
    more: impl FnOnce(&mut Vec<u8>) -> usize,
) {
    out.push(code::LIST32);
    put_counted(out, |out| {
        for &(fid, value) in stamps {
            put_field(out, fid, name_of(fid).as_bytes(), |out| {
                value.write(out);
                1
            });
        }
        let kept = fields.filter(|(fid, ..)| stamps.iter().all(|stamp| stamp.0 != *fid));
        stamps.len() + kept.map(|(.., field)| field.write(out)).count() + more(out)
    });
}

fn name_of(fid: u16) -> &'static str {
    match fid {
        MSG_TYPE => "MdMsgType",
        MSG_STATUS => "MdMsgStatus",
        MSG_NUM => "MdMsgNum",
        MSG_TOTAL => "MdMsgTotal",
        SEQ_NUM => "MdSeqNum",
        SENDER_ID => "MamaSenderId",
        SYMBOL => "MdSubscSymbol",
        SUBSCRIPTION_TYPE => "MdSubscriptionType",
        PURPOSE => "MdSubscMsgType",
        _ => "",
    }
}

fn put_levels(out: &mut Vec<u8>, fid: u16, levels: &[&[u8]]) -> usize {
    put_field(out, fid, b"", |out| {
        out.push(code::ARRAY32);
        put_counted(out, |out| {
            out.push(code::LIST32);
            for level in levels {
                out.extend((level.len() as u32).to_be_bytes());
                out.extend_from_slice(level);
            }
            levels.len()
        });
        1
    });
    1
}

/// The number of AMQP values in a list of fields, if it is exactly as the client expects. Proton goes
/// by a list's count and not by its size, so the two must agree. `note` is shown each field.
#[inline(always)]
fn check_message<'a>(
    list: Item<'a>,
    depth: usize,
    mut note: impl FnMut(u16, Item<'a>),
) -> Option<usize> {
    let mut fields = list.elements().ok().filter(|_| list.is_list() && depth <= MAX_DEPTH)?;
    let mut values = 1;
    loop {
        let (fid, value, count) = match fields.next_by(PlainField::take) {
            Some(plain) => (plain.fid, plain.value, 4 + plain.extras.len() / 2),
            None => match fields.next() {
                Some(field) => check_field(field.ok()?, depth)?,
                None => return fields.is_spent().then_some(values),
            },
        };
        note(fid, value);
        values += count;
    }
}

fn count_message(list: Item, depth: usize) -> Option<usize> {
    check_message(list, depth, |_, _| {})
}

/// A field's fid, its value, and the number of AMQP values in it.
fn check_field(field: Item<'_>, depth: usize) -> Option<(u16, Item<'_>, usize)> {
    let mut parts = field.elements().ok().filter(|_| field.is_list())?;
    let name = parts.next()?.ok()?;
    let fid = parts.next()?.ok()?;
    let value = parts.next()?.ok()?;
    let extras =
        parts.try_fold(0, |count, extra| (extra.ok()?.code == code::UBYTE).then_some(count + 1))?;
    let extras_fit = match value.code {
        code::DOUBLE => extras <= 1,
        code::TIMESTAMP => extras == 2,
        _ => extras == 0,
    };
    let is_labelled = qpidmsg::type_of(name.code) == Some(Type::STRING) && fid.code == code::USHORT;
    let values = 3 + extras + count_value(value, depth)?;
    (is_labelled && extras_fit && parts.is_spent()).then_some((fid.bits() as u16, value, values))
}

fn count_value(value: Item, depth: usize) -> Option<usize> {
    if !matches!(value.code, code::ARRAY8 | code::ARRAY32) {
        return if qpidmsg::type_of(value.code)? == Type::MSG {
            count_message(value, depth + 1)
        } else {
            Some(1)
        };
    }
    let (code, count, mut bodies) = value.array().ok()?;
    if count > bodies.0.len() || !count.is_multiple_of(elements_per_value(qpidmsg::type_of(code)?))
    {
        return None;
    }
    let values = (0..count)
        .try_fold(1, |values, _| Some(values + count_value(bodies.body_of(code).ok()?, depth)?))?;
    bodies.0.is_empty().then_some(values)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::market::binary::amqp::Reader;

    proptest! {
        #![proptest_config(crate::seeded(4096))]
        #[test]
        fn a_plain_field_reads_as_it_does_the_general_way(
            kind in 0..4_usize,
            damage in prop::option::of((any::<prop::sample::Index>(), any::<u8>())),
        ) {
            let values: [(&[u8], usize); 4] = [
                (b"\x70\0\0\x01\x02", 1),
                (b"\x82abcdefgh\x50\x22", 2),
                (b"\x83abcdefgh\x50\x03\x50\x06", 3),
                (b"\xa1\x03IBM", 1),
            ];
            let mut bytes = Vec::new();
            put_field(&mut bytes, 237, b"name", |out| {
                out.extend(values[kind].0);
                values[kind].1
            });
            if let Some((place, byte)) = damage {
                *place.get_mut(&mut bytes) = byte;
            }
            let mut rest = &bytes[..];
            let Some(plain) = PlainField::take(&mut rest) else {
                prop_assert!(damage.is_some() && rest == bytes);
                return Ok(());
            };
            let mut reader = Reader(&bytes);
            let general = check_field(reader.item().unwrap(), 0);
            prop_assert_eq!(general, Some((plain.fid, plain.value, 4 + plain.extras.len() / 2)));
            prop_assert_eq!(reader.0, rest);
        }
    }
}
