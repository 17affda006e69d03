//! What the address of an OpenMAMA program's receiving link says that it wants.

use crate::listen::mama::{Content, Purpose, Request, Source};
use crate::market::binary::topic::to_subject;

const SINGLE: &[u8] = b"tickwell/";

#[derive(Debug, PartialEq)]
pub enum Address {
    /// `tickwell/%u`, or `tickwell/OPTIONS/%u`: the program's one link, for all that it receives.
    Single { options: String },
    /// `MAMA/%u`: where replies go, and the market data that they begin.
    Replies,
    /// `MAMA/_MD/SOURCE` or `MAMA/_MDDD/SOURCE/…`: a publisher listens for requests.
    Requests(Source),
    /// `MAMA/TOPIC`: a basic topic, or with `MAMA/%r/%S` a whole source.
    Topic(Vec<u8>),
    /// `MAMA/SOURCE/SYMBOL`, which a basic topic with a slash in it looks just like.
    Symbol { request: Request, as_topic: Vec<u8> },
    /// The stock client opens links for its inboxes, and nobody ever sends to them.
    Unused,
}

impl Address {
    /// `None` is not one of OpenMAMA's addresses.
    pub fn read(address: &[u8]) -> Option<Self> {
        if let Some(rest) = address.strip_prefix(SINGLE) {
            let options = split_at_slash(rest).map_or(&[][..], |(options, _)| options);
            return Some(Self::Single { options: String::from_utf8_lossy(options).into() });
        }
        let rest = if address == b"MAMA" { &[] } else { address.strip_prefix(b"MAMA/")? };
        let joined =
            |first: &[u8], second: &[u8]| to_subject(&[first, second].join(&b'.')).into_owned();
        Some(match split_at_slash(rest) {
            _ if rest.is_empty() || rest.starts_with(b"_INBOX.") => Self::Unused,
            Some((root @ b"_MDDD", rest)) => {
                let name = split_at_slash(rest).map_or(rest, |(name, _symbol)| name);
                Self::Requests(Source::new(&joined(root, name)))
            }
            // The client takes a source with a dot in it for a source and a symbol.
            Some((root @ b"_MD", rest)) => {
                let name = split_at_slash(rest).map_or(rest.to_vec(), |(a, b)| [a, b].join(&b'.'));
                Self::Requests(Source::new(&joined(root, &name)))
            }
            Some((source, symbol)) => Self::Symbol {
                request: subscription(&joined(b"_MD", source), &joined(source, symbol)),
                as_topic: to_subject(rest).into(),
            },
            None if is_uuid(rest) => Self::Replies,
            None => Self::Topic(to_subject(rest).into()),
        })
    }
}

fn subscription(source: &[u8], subject: &[u8]) -> Request {
    Request::new(&Source::new(source), subject, Content::Fields, Purpose::Subscribe)
}

pub fn is_address(address: &[u8]) -> bool {
    Address::read(address).is_some()
}

pub fn is_single(address: &[u8]) -> bool {
    address.starts_with(SINGLE)
}

fn split_at_slash(text: &[u8]) -> Option<(&[u8], &[u8])> {
    memchr::memchr(b'/', text).map(|slash| (&text[..slash], &text[slash + 1..]))
}

fn is_uuid(text: &[u8]) -> bool {
    text.split(|&byte| byte == b'-').map(<[u8]>::len).eq([8, 4, 4, 4, 12])
}

/// The link address in a URL. What precedes it holds the client's password, and goes no further.
pub fn in_url(url: &[u8]) -> &[u8] {
    let from_host = match memchr::memmem::find(url, b"://") {
        Some(scheme_end) => &url[scheme_end + 3..],
        // Proton takes a URL with no scheme too.
        None if split_at_slash(url).is_some_and(|(host, _)| host.contains(&b'@')) => url,
        None => return url,
    };
    split_at_slash(from_host).map_or(&[], |(_, address)| address)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_three_shapes_are_understood() {
        let symbol = Address::Symbol {
            request: subscription(b"_MD.FX", b"FX.EUR/USD%201M"),
            as_topic: b"FX/EUR/USD%201M".into(),
        };
        for (address, expected) in [
            ("tickwell/1", Some(Address::Single { options: String::new() })),
            ("tickwell/conflate/1", Some(Address::Single { options: "conflate".into() })),
            ("MAMA/bfb14afc-0085-11f2-9271-02fc00000001", Some(Address::Replies)),
            ("MAMA/_MD/NYSE", Some(Address::Requests(Source::new(b"_MD.NYSE")))),
            ("MAMA/_MD/NYSE/L2", Some(Address::Requests(Source::new(b"_MD.NYSE.L2")))),
            ("MAMA/_MDDD/WOMBAT", Some(Address::Requests(Source::new(b"_MDDD.WOMBAT")))),
            ("MAMA/_MDDD/WOMBAT/DATA_DICT", Some(Address::Requests(Source::new(b"_MDDD.WOMBAT")))),
            ("MAMA/FX/EUR/USD 1M", Some(symbol)),
            ("MAMA/a.*", Some(Address::Topic(b"a.%2A".into()))),
            ("MAMA/_INBOX.1", Some(Address::Unused)),
            ("MAMA", Some(Address::Unused)),
            ("MAMA.news", None),
        ] {
            assert_eq!(Address::read(address.as_bytes()), expected, "{address}");
        }
    }

    #[test]
    fn the_password_stays_behind() {
        assert_eq!(in_url(b"amqp://user:secret@host:5672/MAMA/a@b"), b"MAMA/a@b");
        assert_eq!(in_url(b"amqp://user:secret@host:5672"), b"");
        assert_eq!(in_url(b"user:secret@host/MAMA/a"), b"MAMA/a");
    }
}
