//! A qpidmsg field of one short value, exactly as OpenMAMA writes it. Nearly all fields are such, and
//! this reads one in a few comparisons. Any other takes the general way.
//!
//! ```text
//! d0 size(4) count(4) | a1 length name | 60 fid(2) | code body | (50 extra)*
//! ```

use super::amqp::{Item, code};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PlainField<'a> {
    /// With its NUL.
    pub name: &'a [u8],
    pub fid: u16,
    pub value: Item<'a>,
    /// The AMQP values after `value`, of two bytes each: a price's hints, or a time's two.
    pub extras: &'a [u8],
}

/// By code, the width of a value that has a MAMA type, a fixed width and no extras.
const WIDTHS: [u8; 256] = {
    use code::*;
    let mut widths = [u8::MAX; 256];
    let mut each = 0;
    while each < widths.len() {
        widths[each] = match each as u8 {
            TRUE | FALSE | UINT_ZERO | ULONG_ZERO => 0,
            UBYTE | BYTE | UINT_SMALL | ULONG_SMALL | INT_SMALL | LONG_SMALL | BOOLEAN => 1,
            USHORT | SHORT => 2,
            UINT | INT | FLOAT | CHAR => 4,
            ULONG | LONG | DOUBLE => 8,
            _ => u8::MAX,
        };
        each += 1;
    }
    widths
};

impl<'a> PlainField<'a> {
    /// Takes the first field off `bytes` if it is plain, and its size and count agree with its content.
    #[inline(always)]
    pub fn take(bytes: &mut &'a [u8]) -> Option<Self> {
        use code::*;
        let (head, rest) = bytes.split_first_chunk()?;
        let &[LIST32, 0, 0, 0, size, 0, 0, 0, count, STRING8, name_len] = head else { return None };
        let (content, rest) = rest.split_at_checked(size.checked_sub(6)?.into())?;
        let (name, content) = content.split_at_checked(name_len.into())?;
        let &[USHORT, high, low, code, ref tail @ ..] = content else { return None };
        let (body, extras) = match (count, code, tail) {
            (3, _, _) if usize::from(WIDTHS[usize::from(code)]) == tail.len() => (tail, &[][..]),
            (4, DOUBLE, [_, _, _, _, _, _, _, _, UBYTE, _])
            | (5, TIMESTAMP, [_, _, _, _, _, _, _, _, UBYTE, _, UBYTE, _]) => tail.split_at(8),
            (3, STRING8, [len, text @ ..]) if usize::from(*len) == text.len() => (text, &[][..]),
            _ => return None,
        };
        *bytes = rest;
        Some(Self {
            name,
            fid: u16::from_be_bytes([high, low]),
            value: Item { code, body },
            extras,
        })
    }
}
