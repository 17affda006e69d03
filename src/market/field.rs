//! The packed list of fields that every message and image is held in.
//!
//! ```text
//! field   id: u16 | spelling: u16 | type: u8 | length: u8               | value
//!         id: u16 | spelling: u16 | type: u8 | 255: u8 | length: u32    | value
//! label   id: u16 | spelling: u16 | name length: u8 | 254: u8 | fid: u16 | name
//! ```
//!
//! A field whose spelling has no key in the dictionary is *spelt out*: a label stands before it, and
//! counts as part of it.
//!
//! Numbers are little-endian. The value of a sub-message is such a list, and so is that of a
//! vector, whose elements have [`Key::NONE`]. [`super::value`] gives the other values' bytes.
//! Keys mean something only with the dictionary that made them, so packed fields never leave
//! the process; [`super::portable`] is their form on disk.

/// Names a field within one dictionary.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key {
    /// Fields with the same id, unless it is [`Key::UNLISTED`], are the same field. One that the
    /// dictionary declares has one id, whether it came by fid or by name.
    pub id: u16,
    /// The fid and name exactly as published.
    pub spelling: u16,
}

impl Key {
    /// The key of a vector's element.
    pub const NONE: Self = Self::known(u16::MAX);

    /// The spelling of every field that is spelt out, and the id of those that are not declared.
    pub const UNLISTED: u16 = u16::MAX - 1;

    #[inline(always)]
    pub fn is_spelt_out(self) -> bool {
        self.spelling == Self::UNLISTED
    }

    /// The key of one of [`super::known`]'s ids, the same in every dictionary.
    pub const fn known(id: u16) -> Self {
        Self { id, spelling: id }
    }
}

/// OpenMAMA's type codes, and three more for what only JSON can say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Type(pub u8);

impl Type {
    pub const MSG: Self = Self(1);
    pub const OPAQUE: Self = Self(7);
    pub const STRING: Self = Self(8);
    pub const BOOL: Self = Self(9);
    pub const CHAR: Self = Self(10);
    pub const I8: Self = Self(14);
    pub const U8: Self = Self(15);
    pub const I16: Self = Self(16);
    pub const U16: Self = Self(17);
    pub const I32: Self = Self(18);
    pub const U32: Self = Self(19);
    pub const I64: Self = Self(20);
    pub const U64: Self = Self(21);
    pub const F32: Self = Self(24);
    pub const F64: Self = Self(25);
    pub const TIME: Self = Self(26);
    pub const PRICE: Self = Self(27);
    pub const VECTOR_STRING: Self = Self(46);
    pub const VECTOR_MSG: Self = Self(47);
    pub const VECTOR_TIME: Self = Self(48);
    pub const VECTOR_PRICE: Self = Self(49);
    /// A JSON number, kept as its text so that it stays exact.
    pub const NUMBER: Self = Self(200);
    pub const NULL: Self = Self(201);
    /// A JSON array, whose elements may differ in type.
    pub const LIST: Self = Self(202);

    /// The type of this vector type's elements.
    pub fn element(self) -> Option<Self> {
        match self {
            Self(code @ (29 | 30 | 34..=41 | 44 | 45)) => Some(Self(code - 20)),
            Self::VECTOR_STRING => Some(Self::STRING),
            Self::VECTOR_MSG => Some(Self::MSG),
            Self::VECTOR_TIME => Some(Self::TIME),
            Self::VECTOR_PRICE => Some(Self::PRICE),
            _ => None,
        }
    }

    #[inline]
    pub fn is_vector(self) -> bool {
        self == Self::LIST || self.element().is_some()
    }

    /// Whether a value of this type is a list of fields.
    pub fn holds_fields(self) -> bool {
        self == Self::MSG || self.is_vector()
    }
}

pub const HEAD_LEN: usize = 6;
pub const LONG_HEAD_LEN: usize = HEAD_LEN + 4;
const LABEL_HEAD_LEN: usize = HEAD_LEN + 2;
/// The longest value whose length fits the usual head.
pub const MAX_SHORT_LEN: usize = LABEL as usize - 1;
const LABEL: u8 = 254;
const LONG: u8 = 255;

#[derive(Clone, Copy, Debug)]
pub struct Field<'a> {
    pub key: Key,
    pub kind: Type,
    /// The value's bytes.
    pub bytes: &'a [u8],
    /// The whole field as it lies in the list.
    pub packed: &'a [u8],
}

impl<'a> Field<'a> {
    /// The fid and name, if the field is spelt out.
    #[inline(always)]
    pub fn spelt_out(&self) -> Option<(u16, &'a [u8])> {
        if !self.key.is_spelt_out() {
            return None;
        }
        let (&[.., name_len, LABEL, fid0, fid1], rest) =
            self.packed.split_first_chunk::<LABEL_HEAD_LEN>()?
        else {
            return None;
        };
        Some((u16::from_le_bytes([fid0, fid1]), &rest[..name_len.into()]))
    }

    /// The field as it lies after its label.
    #[inline(always)]
    pub fn unlabelled(self) -> Self {
        let label_len = self.spelt_out().map_or(0, |(_, name)| LABEL_HEAD_LEN + name.len());
        Self { packed: &self.packed[label_len..], ..self }
    }
}

/// A packed list, which iterates over its fields.
#[derive(Clone, Debug, Default)]
pub struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    pub fn new(packed: &'a [u8]) -> Self {
        Self(packed)
    }

    /// The fields not yet iterated over.
    pub fn as_bytes(&self) -> &'a [u8] {
        self.0
    }

    /// The last field with this declared id, as the last of several duplicates counts.
    pub fn get(&self, id: u16) -> Option<Field<'a>> {
        self.clone().filter(|field| field.key.id == id).last()
    }
}

impl<'a> Iterator for Fields<'a> {
    type Item = Field<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Field<'a>> {
        let head: &[u8; HEAD_LEN] = self.0.first_chunk()?;
        let mut kind = head[4];
        let mut start = HEAD_LEN;
        let mut len = usize::from(head[5]);
        if len > MAX_SHORT_LEN {
            if head[5] == LABEL {
                std::hint::cold_path();
                start += LABEL_HEAD_LEN + usize::from(head[4]);
                kind = *self.0.get(start - 2)?;
                len = (*self.0.get(start - 1)?).into();
            }
            if len > MAX_SHORT_LEN {
                len = u32::from_le_bytes(*self.0.get(start..)?.first_chunk()?) as usize;
                start += 4;
            }
        }
        let (packed, rest) = self.0.split_at_checked(start + len)?;
        self.0 = rest;
        let key = Key {
            id: u16::from_le_bytes([head[0], head[1]]),
            spelling: u16::from_le_bytes([head[2], head[3]]),
        };
        Some(Field { key, kind: Type(kind), bytes: &packed[start..], packed })
    }
}

#[inline(always)]
pub fn head(key: Key, kind: Type, short_len: u8) -> [u8; HEAD_LEN] {
    let mut head = [0, 0, 0, 0, kind.0, short_len];
    let key = u32::from(key.id) | u32::from(key.spelling) << u16::BITS;
    head[..4].copy_from_slice(&key.to_le_bytes());
    head
}

#[inline(always)]
pub fn long_head(key: Key, kind: Type, len: usize) -> [u8; LONG_HEAD_LEN] {
    let mut long = [0; LONG_HEAD_LEN];
    long[..HEAD_LEN].copy_from_slice(&head(key, kind, LONG));
    long[HEAD_LEN..].copy_from_slice(&(len as u32).to_le_bytes());
    long
}

/// What stands before the name in a label. The name has at most 255 bytes.
pub fn label_head(key: Key, fid: u16, name: &[u8]) -> [u8; LABEL_HEAD_LEN] {
    let mut label = [0; LABEL_HEAD_LEN];
    label[..HEAD_LEN].copy_from_slice(&head(key, Type(name.len() as u8), LABEL));
    label[HEAD_LEN..].copy_from_slice(&fid.to_le_bytes());
    label
}

/// Starts a field that is spelt as `field` is, and returns the key to put its value under.
#[inline(always)]
pub fn put_label(out: &mut Vec<u8>, field: &Field<'_>) -> Key {
    if field.key.is_spelt_out() {
        let label_len = field.packed.len() - field.unlabelled().packed.len();
        out.extend_from_slice(&field.packed[..label_len]);
    }
    field.key
}

/// Appends a field whose value is `bytes`.
#[inline(always)]
pub fn put(out: &mut Vec<u8>, key: Key, kind: Type, bytes: &[u8]) {
    if bytes.len() <= MAX_SHORT_LEN {
        out.extend_from_slice(&head(key, kind, bytes.len() as u8));
        crate::short::append(out, bytes);
    } else {
        put_with(out, key, kind, |out| out.extend_from_slice(bytes));
    }
}

/// Appends a field whose value `fill` writes: a sub-message, a vector, or text of unknown length.
#[inline]
pub fn put_with<T>(
    out: &mut Vec<u8>,
    key: Key,
    kind: Type,
    fill: impl FnOnce(&mut Vec<u8>) -> T,
) -> T {
    out.extend_from_slice(&long_head(key, kind, 0));
    let start = out.len();
    let result = fill(out);
    let len = (out.len() - start) as u32;
    out[start - 4..start].copy_from_slice(&len.to_le_bytes());
    result
}
