//! A dictionary as OpenMAMA sends it: one field for each entry, whose fid, name and type are the
//! entry, and whose value is a placeholder.

use super::request::{DICTIONARY_ROOT, Source};
use crate::broker::Vpn;
use crate::market::Encoding;
use crate::market::dictionary::Dictionary;
use crate::market::field::{Fields, Key, Type, put, put_with};

/// The dictionary file of the market data that has this source's name, or else the first cache's.
pub fn payload(vpn: &Vpn, source: &Source) -> Vec<u8> {
    let caches = vpn.caches();
    let name = source.subject().strip_prefix(DICTIONARY_ROOT).unwrap_or(source.subject());
    let any_symbol = [name, b".*"].concat();
    match caches.holding(&any_symbol).or(caches.all.first()) {
        Some(cache) => encode(cache.dictionary(&any_symbol)),
        None => encode(&Dictionary::standard()),
    }
}

fn encode(dictionary: &Dictionary) -> Vec<u8> {
    let (mut packed, mut payload) = (Vec::new(), Vec::new());
    for entry in dictionary.declared() {
        if let Ok(key) = dictionary.key(entry.fid, entry.name.as_bytes()) {
            put_placeholder(key, entry.kind, &mut packed);
        }
    }
    Encoding::Qpidmsg.encode(Fields::new(&packed), dictionary, &mut payload);
    payload
}

/// Zeros matter: the client reads some fids as a part's number or an entitlement code.
fn put_placeholder(key: Key, kind: Type, out: &mut Vec<u8>) {
    if let Some(element) = kind.element() {
        return put_with(out, key, kind, |out| put_placeholder(Key::NONE, element, out));
    }
    let width = match kind {
        Type::MSG | Type::OPAQUE | Type::STRING => 0,
        Type::BOOL | Type::CHAR | Type::I8 | Type::U8 => 1,
        Type::I16 | Type::U16 => 2,
        Type::I32 | Type::U32 | Type::F32 => 4,
        Type::I64 | Type::U64 | Type::F64 => 8,
        Type::PRICE => 9,
        Type::TIME => 14,
        // qpidmsg has no such type, and the entry's name is worth more than its type.
        _ => return put(out, key, Type::STRING, b""),
    };
    put(out, key, kind, &[0; 14][..width]);
}
