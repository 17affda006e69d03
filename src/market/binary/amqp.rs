//! The AMQP 1.0 type system, which qpidmsg payloads and the AMQP listener are both written in.
//!
//! Values are read in place and are not checked beyond their lengths: OpenMAMA writes chars that
//! are not code points, strings that are not UTF-8 and timestamps that are not milliseconds.
//!
//! ```text
//! value     = code body | 00 descriptor value
//! code 4x to 9x: a body of 0, 1, 2, 4, 8 or 16 bytes
//! code ax, bx:   size(1 or 4) bytes
//! code cx, dx:   size(1 or 4) count(1 or 4) value*          a list or a map
//! code ex, fx:   size(1 or 4) count(1 or 4) code body*      an array
//! ```

pub mod code {
    pub const DESCRIBED: u8 = 0x00;
    pub const NULL: u8 = 0x40;
    pub const TRUE: u8 = 0x41;
    pub const FALSE: u8 = 0x42;
    pub const UINT_ZERO: u8 = 0x43;
    pub const ULONG_ZERO: u8 = 0x44;
    pub const LIST_EMPTY: u8 = 0x45;
    pub const UBYTE: u8 = 0x50;
    pub const BYTE: u8 = 0x51;
    pub const UINT_SMALL: u8 = 0x52;
    pub const ULONG_SMALL: u8 = 0x53;
    pub const INT_SMALL: u8 = 0x54;
    pub const LONG_SMALL: u8 = 0x55;
    pub const BOOLEAN: u8 = 0x56;
    pub const USHORT: u8 = 0x60;
    pub const SHORT: u8 = 0x61;
    pub const UINT: u8 = 0x70;
    pub const INT: u8 = 0x71;
    pub const FLOAT: u8 = 0x72;
    pub const CHAR: u8 = 0x73;
    pub const ULONG: u8 = 0x80;
    pub const LONG: u8 = 0x81;
    pub const DOUBLE: u8 = 0x82;
    pub const TIMESTAMP: u8 = 0x83;
    pub const UUID: u8 = 0x98;
    pub const BINARY8: u8 = 0xa0;
    pub const STRING8: u8 = 0xa1;
    pub const SYMBOL8: u8 = 0xa3;
    pub const BINARY32: u8 = 0xb0;
    pub const STRING32: u8 = 0xb1;
    pub const SYMBOL32: u8 = 0xb3;
    pub const LIST8: u8 = 0xc0;
    pub const MAP8: u8 = 0xc1;
    pub const LIST32: u8 = 0xd0;
    pub const MAP32: u8 = 0xd1;
    pub const ARRAY8: u8 = 0xe0;
    pub const ARRAY32: u8 = 0xf0;
}

/// The descriptors of a message's sections.
pub mod section {
    pub const HEADER: u8 = 0x70;
    pub const MESSAGE_ANNOTATIONS: u8 = 0x72;
    pub const PROPERTIES: u8 = 0x73;
    pub const APPLICATION_PROPERTIES: u8 = 0x74;
    pub const DATA: u8 = 0x75;
    pub const SEQUENCE: u8 = 0x76;
    pub const VALUE: u8 = 0x77;
    pub const FOOTER: u8 = 0x78;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("an AMQP value is cut short or has the wrong type")]
pub struct Malformed;

/// One value, borrowed from its buffer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Item<'a> {
    pub code: u8,
    /// What follows the code and the size.
    pub body: &'a [u8],
}

/// The bytes that have not been read yet.
#[derive(Clone, Copy, Debug)]
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    #[inline]
    pub fn take<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (head, rest) = self.0.split_first_chunk().ok_or(Malformed)?;
        self.0 = rest;
        Ok(*head)
    }

    #[inline]
    fn size(&mut self, code: u8) -> Result<usize, Malformed> {
        Ok(if code & 0x10 == 0 {
            self.take::<1>()?[0].into()
        } else {
            u32::from_be_bytes(self.take()?) as usize
        })
    }

    #[inline(always)]
    pub fn item(&mut self) -> Result<Item<'a>, Malformed> {
        match self.take()? {
            [code::DESCRIBED] => {
                let body = described(self.0)?;
                self.0 = &self.0[body.len()..];
                Ok(Item { code: code::DESCRIBED, body })
            }
            [code] => self.body_of(code),
        }
    }

    /// Reads a value whose code is already known, as an array's elements are.
    #[inline(always)]
    pub fn body_of(&mut self, code: u8) -> Result<Item<'a>, Malformed> {
        let length = match code >> 4 {
            0..4 => return Err(Malformed),
            4 => 0,
            width @ 5..10 => 1 << (width - 5),
            _ => self.size(code)?,
        };
        let body = self.0.split_off(..length).ok_or(Malformed)?;
        Ok(Item { code, body })
    }

    /// Reads a described value, such as a performative or a section, as its descriptor's number and
    /// the value. A descriptor that the standard does not define has the number 0.
    #[inline(always)]
    pub fn composite(&mut self) -> Result<(u8, Item<'a>), Malformed> {
        if let [code::DESCRIBED, code::ULONG_SMALL, number, value @ ..] = self.0 {
            self.0 = value;
            return Ok((*number, self.item()?));
        }
        let [code::DESCRIBED] = self.take()? else { return Err(Malformed) };
        Ok((self.item()?.descriptor(), self.item()?))
    }
}

/// The descriptor and the value at the start of `bytes`. Descriptors nest without limit, so they are
/// counted and not recursed into. This takes no `Reader`, so that its caller's stays in registers.
#[cold]
fn described(bytes: &[u8]) -> Result<&[u8], Malformed> {
    let mut reader = Reader(bytes);
    let mut missing = 2_usize;
    while missing > 0 {
        match reader.take()? {
            [code::DESCRIBED] => missing += 1,
            [code] => missing -= reader.body_of(code).map(|_| 1)?,
        }
    }
    Ok(&bytes[..bytes.len() - reader.0.len()])
}

impl<'a> Item<'a> {
    pub const NULL: Self = Self { code: code::NULL, body: &[] };

    pub fn is_null(self) -> bool {
        self.code == code::NULL
    }

    /// A fixed-width body as a big-endian number.
    #[inline]
    pub fn bits(self) -> u64 {
        match *self.body {
            [a] => a.into(),
            [a, b] => u16::from_be_bytes([a, b]).into(),
            [a, b, c, d] => u32::from_be_bytes([a, b, c, d]).into(),
            [a, b, c, d, e, f, g, h] => u64::from_be_bytes([a, b, c, d, e, f, g, h]),
            _ => 0,
        }
    }

    pub fn boolean(self) -> Option<bool> {
        match self.code {
            code::TRUE => Some(true),
            code::FALSE | code::BOOLEAN => Some(self.bits() != 0),
            _ => None,
        }
    }

    #[inline]
    pub fn unsigned(self) -> Option<u64> {
        use code::*;
        matches!(
            self.code,
            UBYTE | USHORT | UINT_ZERO | UINT_SMALL | UINT | ULONG_ZERO | ULONG_SMALL | ULONG
        )
        .then(|| self.bits())
    }

    #[inline]
    pub fn signed(self) -> Option<i64> {
        match self.code {
            code::BYTE | code::INT_SMALL | code::LONG_SMALL => Some((self.bits() as i8).into()),
            code::SHORT => Some((self.bits() as i16).into()),
            code::INT => Some((self.bits() as i32).into()),
            code::LONG => Some(self.bits() as i64),
            _ => None,
        }
    }

    /// The content of a string, a symbol or a binary.
    #[inline]
    pub fn bytes(self) -> Option<&'a [u8]> {
        matches!(self.code >> 4, 0xa | 0xb).then_some(self.body)
    }

    /// The elements of a list, or the keys and values of a map in turn.
    #[inline]
    pub fn elements(self) -> Result<Elements<'a>, Malformed> {
        let mut reader = Reader(self.body);
        match self.code {
            code::LIST_EMPTY => Ok(Elements { left: 0, reader }),
            code::LIST8 | code::LIST32 | code::MAP8 | code::MAP32 => {
                Ok(Elements { left: reader.size(self.code)?, reader })
            }
            _ => Err(Malformed),
        }
    }

    pub fn is_list(self) -> bool {
        matches!(self.code, code::LIST_EMPTY | code::LIST8 | code::LIST32)
    }

    pub fn is_map(self) -> bool {
        matches!(self.code, code::MAP8 | code::MAP32)
    }

    /// The entries of a map, as far as it can be read. A key that is not text is given as empty.
    pub fn entries(self) -> impl Iterator<Item = (&'a [u8], Self)> {
        let mut items = self.elements().into_iter().flatten().flatten();
        std::iter::from_fn(move || Some((items.next()?.bytes().unwrap_or_default(), items.next()?)))
    }

    /// A map's value for `key`.
    pub fn get(self, key: &str) -> Option<Self> {
        self.entries().find(|(other, _)| *other == key.as_bytes()).map(|(_, value)| value)
    }

    /// The first `N` elements of a list. Those that it lacks are null, as the standard reads them.
    #[inline]
    pub fn fields<const N: usize>(self) -> Result<[Self; N], Malformed> {
        let mut fields = [Self::NULL; N];
        for (field, item) in fields.iter_mut().zip(self.elements()?) {
            *field = item?;
        }
        Ok(fields)
    }

    /// An array's element code, its count, and the elements' bodies.
    #[inline]
    pub fn array(self) -> Result<(u8, usize, Reader<'a>), Malformed> {
        let mut reader = Reader(self.body);
        let count = reader.size(self.code)?;
        let [code] = reader.take()?;
        Ok((code, count, reader))
    }

    /// The descriptor's number and the value of a described item.
    pub fn composite(self) -> Result<(u8, Self), Malformed> {
        let mut reader = Reader(if self.code == code::DESCRIBED { self.body } else { &[] });
        Ok((reader.item()?.descriptor(), reader.item()?))
    }

    /// Writes the value as it was read.
    pub fn write(self, out: &mut Vec<u8>) {
        out.push(self.code);
        match self.code >> 4 {
            0xa | 0xc | 0xe => out.push(self.body.len() as u8),
            0xb | 0xd | 0xf => out.extend((self.body.len() as u32).to_be_bytes()),
            _ => {}
        }
        out.extend_from_slice(self.body);
    }

    fn descriptor(self) -> u8 {
        match self.unsigned() {
            Some(number) => number.try_into().unwrap_or(0),
            None => NAMED
                .iter()
                .find(|(name, _)| name.as_bytes() == self.body)
                .map_or(0, |named| named.1),
        }
    }
}

/// A peer may send a descriptor's name in place of its number.
const NAMED: [(&str, u8); 30] = [
    ("amqp:open:list", 0x10),
    ("amqp:begin:list", 0x11),
    ("amqp:attach:list", 0x12),
    ("amqp:flow:list", 0x13),
    ("amqp:transfer:list", 0x14),
    ("amqp:disposition:list", 0x15),
    ("amqp:detach:list", 0x16),
    ("amqp:end:list", 0x17),
    ("amqp:close:list", 0x18),
    ("amqp:received:list", 0x23),
    ("amqp:accepted:list", 0x24),
    ("amqp:rejected:list", 0x25),
    ("amqp:released:list", 0x26),
    ("amqp:modified:list", 0x27),
    ("amqp:source:list", 0x28),
    ("amqp:target:list", 0x29),
    ("amqp:coordinator:list", 0x30),
    ("amqp:declare:list", 0x31),
    ("amqp:discharge:list", 0x32),
    ("amqp:transactional-state:list", 0x34),
    ("amqp:sasl-init:list", 0x41),
    ("amqp:sasl-response:list", 0x43),
    ("amqp:message-annotations:map", section::MESSAGE_ANNOTATIONS),
    ("amqp:footer:map", section::FOOTER),
    ("amqp:header:list", section::HEADER),
    ("amqp:properties:list", section::PROPERTIES),
    ("amqp:application-properties:map", section::APPLICATION_PROPERTIES),
    ("amqp:data:binary", section::DATA),
    ("amqp:amqp-sequence:list", section::SEQUENCE),
    ("amqp:amqp-value:*", section::VALUE),
];

#[derive(Clone, Copy, Debug)]
pub struct Elements<'a> {
    /// As the list claims. Each element takes a byte at least, so a lie ends in an error.
    left: usize,
    reader: Reader<'a>,
}

impl<'a> Elements<'a> {
    /// Takes the next element by `quick`, which uses up either that one element or nothing.
    #[inline(always)]
    pub fn next_by<T>(&mut self, quick: impl FnOnce(&mut &'a [u8]) -> Option<T>) -> Option<T> {
        let left = self.left.checked_sub(1)?;
        let element = quick(&mut self.reader.0)?;
        self.left = left;
        Some(element)
    }

    /// Whether the list holds no bytes beyond the elements read so far.
    pub fn is_spent(&self) -> bool {
        self.reader.0.is_empty()
    }
}

impl<'a> Iterator for Elements<'a> {
    type Item = Result<Item<'a>, Malformed>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        self.left = self.left.checked_sub(1)?;
        Some(self.reader.item().inspect_err(|_| self.left = 0))
    }
}

/// A value to write.
#[derive(Clone, Copy, Debug)]
pub enum Put<'a> {
    Null,
    Bool(bool),
    Ubyte(u8),
    Ushort(u16),
    Uint(u32),
    Ulong(u64),
    Int(i32),
    Binary(&'a [u8]),
    String(&'a [u8]),
    Symbol(&'a str),
    Symbols(&'a [&'a str]),
    /// A value as it was read.
    Item(Item<'a>),
    List(&'a [Put<'a>]),
    /// Keys and values in turn.
    Map(&'a [Put<'a>]),
    /// A described list.
    Composite(u8, &'a [Put<'a>]),
}

impl Put<'_> {
    #[inline]
    pub fn write(self, out: &mut Vec<u8>) {
        match self {
            Self::Null => out.push(code::NULL),
            Self::Bool(value) => out.push(if value { code::TRUE } else { code::FALSE }),
            Self::Ubyte(value) => out.extend([code::UBYTE, value]),
            Self::Ushort(value) => put_fixed(out, code::USHORT, value.to_be_bytes()),
            Self::Uint(0) => out.push(code::UINT_ZERO),
            Self::Uint(value @ ..256) => out.extend([code::UINT_SMALL, value as u8]),
            Self::Uint(value) => put_fixed(out, code::UINT, value.to_be_bytes()),
            Self::Ulong(0) => out.push(code::ULONG_ZERO),
            Self::Ulong(value @ ..256) => out.extend([code::ULONG_SMALL, value as u8]),
            Self::Ulong(value) => put_fixed(out, code::ULONG, value.to_be_bytes()),
            Self::Int(value) => put_fixed(out, code::INT, value.to_be_bytes()),
            Self::Binary(bytes) => put_sized(out, code::BINARY8, &[bytes]),
            Self::String(bytes) => put_sized(out, code::STRING8, &[bytes]),
            Self::Symbol(text) => put_sized(out, code::SYMBOL8, &[text.as_bytes()]),
            Self::Symbols(symbols) => put_symbols(out, symbols),
            Self::Item(item) => item.write(out),
            Self::List(items) => put_compound(out, code::LIST32, items),
            Self::Map(items) => put_compound(out, code::MAP32, items),
            Self::Composite(descriptor, fields) => put_composite(out, descriptor, fields),
        }
    }
}

#[inline]
pub fn put_fixed<const N: usize>(out: &mut Vec<u8>, code: u8, body: [u8; N]) {
    out.push(code);
    out.extend_from_slice(&body);
}

/// Writes `parts` as one value under `short_code`, or under its 32-bit twin if they need that.
#[inline]
pub fn put_sized(out: &mut Vec<u8>, short_code: u8, parts: &[&[u8]]) {
    let length: usize = parts.iter().map(|part| part.len()).sum();
    match u8::try_from(length) {
        Ok(length) => out.extend([short_code, length]),
        Err(_) => put_fixed(out, short_code | 0x10, (length as u32).to_be_bytes()),
    }
    parts.iter().for_each(|part| out.extend_from_slice(part));
}

pub fn put_descriptor(out: &mut Vec<u8>, descriptor: u8) {
    out.extend([code::DESCRIBED, code::ULONG_SMALL, descriptor]);
}

/// Writes the size and count of a 32-bit list, map or array around `content`, which returns the count.
#[inline]
pub fn put_counted(out: &mut Vec<u8>, content: impl FnOnce(&mut Vec<u8>) -> usize) {
    let start = out.len();
    out.extend([0; 8]);
    let count = content(out) as u32;
    let size = (out.len() - start - 4) as u32;
    out[start..start + 4].copy_from_slice(&size.to_be_bytes());
    out[start + 4..start + 8].copy_from_slice(&count.to_be_bytes());
}

fn put_symbols(out: &mut Vec<u8>, symbols: &[&str]) {
    out.push(code::ARRAY32);
    put_counted(out, |out| {
        out.push(code::SYMBOL32);
        for symbol in symbols {
            out.extend((symbol.len() as u32).to_be_bytes());
            out.extend(symbol.as_bytes());
        }
        symbols.len()
    });
}

fn put_composite(out: &mut Vec<u8>, descriptor: u8, fields: &[Put]) {
    put_descriptor(out, descriptor);
    put_compound(out, code::LIST32, fields);
}

fn put_compound(out: &mut Vec<u8>, code: u8, fields: &[Put]) {
    out.push(code);
    put_counted(out, |out| {
        fields.iter().for_each(|field| field.write(out));
        fields.len()
    });
}
