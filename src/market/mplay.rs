//! OpenMAMA's capture files.
//!
//! ```text
//! record   source:transport:symbol:length | 0x1d | length bytes of payload
//! ```

use std::io::{self, BufRead, Read};

use super::binary::topic;

pub const SEPARATOR: u8 = 0x1d;
/// OpenMAMA's own limit is 127.
pub const MAX_HEAD_LEN: u64 = 1024;

#[derive(Debug, PartialEq, Eq)]
pub struct Record {
    /// The source and the symbol, as the AMQP listener would name them.
    pub subject: String,
    pub payload: Vec<u8>,
}

#[derive(Debug, thiserror::Error)]
pub enum RecordError {
    #[error("expected source:transport:symbol:length and the byte 0x1d")]
    BadHead,
    #[error("the file ends {missing} bytes before its payload does")]
    CutShort { missing: u64 },
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// The next record, or `None` at the end of the file. Nothing can be read after an error.
pub fn read_record(file: &mut impl BufRead) -> Result<Option<Record>, RecordError> {
    let mut head = Vec::new();
    file.take(MAX_HEAD_LEN).read_until(SEPARATOR, &mut head)?;
    if head.trim_ascii().is_empty() && file.fill_buf()?.is_empty() {
        return Ok(None);
    }
    let (topic, length) = parse_head(&head).ok_or(RecordError::BadHead)?;
    // The buffer grows with what the file holds, whatever length it claims.
    let mut payload = Vec::new();
    match length - file.take(length).read_to_end(&mut payload)? as u64 {
        0 => Ok(Some(Record {
            subject: String::from_utf8_lossy(&topic::to_subject(&topic)).into(),
            payload,
        })),
        missing => Err(RecordError::CutShort { missing }),
    }
}

fn parse_head(head: &[u8]) -> Option<(Vec<u8>, u64)> {
    let is_colon = |&byte: &u8| byte == b':';
    let mut from_end = head.strip_suffix(&[SEPARATOR])?.rsplitn(2, is_colon);
    let length = str::from_utf8(from_end.next()?).ok()?.parse().ok()?;
    let mut names = from_end.next()?.splitn(3, is_colon);
    let (source, symbol) = (names.next()?, names.nth(1).filter(|symbol| !symbol.is_empty())?);
    Some((if source.is_empty() { symbol.to_vec() } else { [source, symbol].join(&b'.') }, length))
}

/// A record's subject has no wildcard.
#[cfg(any(test, fuzzing))]
pub fn fuzz(mut bytes: &[u8]) {
    while let Ok(Some(record)) = read_record(&mut bytes) {
        let subject = record.subject.as_bytes();
        assert!(crate::subject::is_literal(subject) || subject.len() > crate::subject::MAX_LEN);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::market::{Encoding, decode, dictionary::Dictionary};

    #[test]
    fn the_library_s_capture_is_read_whole() {
        let mut file = &include_bytes!("../../tests/cases/openmama/sample.mplay")[..];
        let (dictionary, mut counts) = (Dictionary::standard(), std::collections::BTreeMap::new());
        while let Some(record) = read_record(&mut file).unwrap() {
            assert_eq!(
                decode(&record.payload, &dictionary, &mut Vec::new()),
                Ok(Encoding::Qpidmsg)
            );
            *counts.entry(record.subject).or_insert(0) += 1;
        }
        assert_eq!(
            format!("{counts:?}"),
            r#"{"TEST.IBM": 100, "TEST.MSFT": 100, "TEST.VOD.L": 100}"#
        );
    }

    #[test]
    fn a_symbol_may_hold_colons_and_spaces() {
        let record = read_record(&mut &b"FX:sub:EUR:USD 1M:3\x1dO\x01\0"[..]).unwrap();
        assert_eq!(
            record,
            Some(Record { subject: "FX.EUR:USD%201M".into(), payload: b"O\x01\0".into() })
        );
    }

    #[test]
    fn damage_is_named() {
        let error = |mut file: &[u8]| read_record(&mut file).unwrap_err();
        assert!(matches!(
            error(b"A:t:B:99999999999\x1dQ"),
            RecordError::CutShort { missing: 99_999_999_998 }
        ));
        assert!(matches!(error(b"A:B:1\x1dQ"), RecordError::BadHead));
        assert!(matches!(error(br#"{"subject":"md.IBM"}"#), RecordError::BadHead));
    }

    proptest::proptest! {
        #![proptest_config(crate::seeded(256))]
        #[test]
        fn any_file_is_read_or_refused(text in r"(([a.* ]{0,3}:){2,4}[0-3]\x1d.{0,3}){0,4}") {
            fuzz(text.as_bytes());
        }
    }
}
