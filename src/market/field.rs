//! The packed list of fields that every message and image is held in.
//!
//! ```text
//! field   id: u16 | spelling: u16 | type: u8 | length: u8               | value
//!         id: u16 | spelling: u16 | type: u8 | 255: u8 | length: u32    | value
//! ```
//!
//! Numbers are little-endian. The value of a sub-message is such a list, and so is that of a
//! vector, whose elements have [`Key::NONE`]. [`super::value`] gives the other values' bytes.
//! Keys mean something only with the dictionary that made them, so packed fields never leave
//! the process; [`super::portable`] is their form on disk.

/// Names a field within one dictionary.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key {
    /// Fields with the same id are the same field, whether they came by fid or by name.
    pub id: u16,
    /// The fid and name exactly as published.
    pub spelling: u16,
}

impl Key {
    /// The key of a vector's element.
    pub const NONE: Self = Self::known(u16::MAX);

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

    pub fn is_vector(self) -> bool {
        self == Self::LIST || self.element().is_some()
    }
}

const HEAD_LEN: usize = 6;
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

    /// The last field with this id, as the last of several duplicates counts.
    pub fn get(&self, id: u16) -> Option<Field<'a>> {
        self.clone().filter(|field| field.key.id == id).last()
    }
}

impl<'a> Iterator for Fields<'a> {
    type Item = Field<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Field<'a>> {
        let &[id0, id1, spelling0, spelling1, kind, short_len] = self.0.first_chunk()?;
        let (start, len) = match short_len {
            LONG => (HEAD_LEN + 4, u32::from_le_bytes(*self.0[HEAD_LEN..].first_chunk()?) as usize),
            len => (HEAD_LEN, usize::from(len)),
        };
        let (packed, rest) = self.0.split_at_checked(start + len)?;
        self.0 = rest;
        let key = Key {
            id: u16::from_le_bytes([id0, id1]),
            spelling: u16::from_le_bytes([spelling0, spelling1]),
        };
        Some(Field { key, kind: Type(kind), bytes: &packed[start..], packed })
    }
}

#[inline(always)]
fn head(key: Key, kind: Type, short_len: u8) -> [u8; HEAD_LEN] {
    let ([id0, id1], [spelling0, spelling1]) = (key.id.to_le_bytes(), key.spelling.to_le_bytes());
    [id0, id1, spelling0, spelling1, kind.0, short_len]
}

/// Appends a field whose value is `bytes`.
#[inline(always)]
pub fn put(out: &mut Vec<u8>, key: Key, kind: Type, bytes: &[u8]) {
    if bytes.len() < usize::from(LONG) {
        out.extend_from_slice(&head(key, kind, bytes.len() as u8));
        crate::short::append(out, bytes);
    } else {
        put_with(out, key, kind, |out| out.extend_from_slice(bytes));
    }
}

/// Appends a field whose value is the first `len` of `bytes`.
#[inline(always)]
pub fn put_first(out: &mut Vec<u8>, key: Key, kind: Type, bytes: &[u8; 16], len: usize) {
    let mut field = [0; HEAD_LEN + 16];
    field[..HEAD_LEN].copy_from_slice(&head(key, kind, len as u8));
    field[HEAD_LEN..].copy_from_slice(bytes);
    crate::short::append_first(out, &field, HEAD_LEN + len);
}

/// How many bytes two lists start with that are `wanted` fields of the same keys, types and sizes.
#[inline(always)]
pub fn alike_len(left: &[u8], right: &[u8], wanted: impl Fn(u16) -> bool) -> usize {
    let (mut len, end) = (0, left.len().min(right.len()));
    let (left, right) = (&left[..end], &right[..end]);
    while let Some(head) = left.get(len..len + HEAD_LEN)
        && *head == right[len..len + HEAD_LEN]
        && head[HEAD_LEN - 1] != LONG
        && wanted(u16::from_le_bytes([head[0], head[1]]))
    {
        len += HEAD_LEN + usize::from(head[HEAD_LEN - 1]);
    }
    len
}

/// Appends a field whose value `fill` writes: a sub-message, a vector, or text of unknown length.
#[inline]
pub fn put_with<T>(
    out: &mut Vec<u8>,
    key: Key,
    kind: Type,
    fill: impl FnOnce(&mut Vec<u8>) -> T,
) -> T {
    out.extend_from_slice(&head(key, kind, LONG));
    out.extend_from_slice(&[0; 4]);
    let start = out.len();
    let result = fill(out);
    let len = (out.len() - start) as u32;
    out[start - 4..start].copy_from_slice(&len.to_le_bytes());
    result
}
