//! Reads the files that `replay` publishes.

use std::io::{self, BufRead, BufReader, Read};

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use flate2::bufread::MultiGzDecoder;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::client;
use super::doubts::Doubts;
use crate::clock::Micros;
use crate::market::mplay;
use crate::moment::Moment;

const SHAPE: &str = r#"expected one {"subject":…,"fields":{…}} on each line"#;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// The first byte of an object, of white space or of a byte order mark.
const JSON_STARTS: &[u8] = b"{ \t\r\n\xef";
/// The most bytes that a line takes to spell one of a payload, as in `\u0000`.
const MAX_ESCAPE_LEN: usize = 6;
/// Room in a line for the subject, and for keys that are not published.
const LINE_SLACK: usize = 64 * 1024;

#[derive(Debug, PartialEq)]
pub struct Record {
    pub subject: String,
    pub payload: Bytes,
    /// When it was recorded, if its line says so.
    pub time: Option<Micros>,
}

impl Record {
    fn new(subject: &str, payload: Bytes, max_payload: usize) -> Result<Self> {
        ensure!(payload.len() <= max_payload, "above the broker's max_payload");
        Ok(Self {
            subject: client::literal(subject).map_err(anyhow::Error::msg)?,
            payload,
            time: None,
        })
    }
}

/// The messages of a file, whose content tells its format. Read no further after an error.
pub fn read(
    input: impl Read + 'static,
    max_payload: usize,
) -> io::Result<Box<dyn Iterator<Item = Result<Record>>>> {
    let mut input = unzipped(input)?;
    let mut start = Vec::new();
    // A pipe of JSON lines may be slow, and its first line must not wait for more.
    if input.fill_buf()?.first().is_some_and(|first| !JSON_STARTS.contains(first)) {
        input.by_ref().take(mplay::MAX_HEAD_LEN).read_until(mplay::SEPARATOR, &mut start)?;
    }
    let is_capture = start.last() == Some(&mplay::SEPARATOR);
    let mut input = io::Cursor::new(start).chain(input);
    if !is_capture {
        return Ok(Box::new(JsonLines::new(input, max_payload)));
    }
    Ok(Box::new((1u64..).map_while(move |number| {
        let record = mplay::read_record(&mut input).transpose()?.map_err(anyhow::Error::from);
        let record = record.and_then(|it| Record::new(&it.subject, it.payload.into(), max_payload));
        Some(record.with_context(|| format!("record {number}")))
    })))
}

/// Unzips `input` if it is gzipped.
pub fn unzipped(input: impl Read + 'static) -> io::Result<Box<dyn BufRead>> {
    let mut input = BufReader::new(input);
    Ok(match input.fill_buf()?.starts_with(&GZIP_MAGIC) {
        true => Box::new(BufReader::new(MultiGzDecoder::new(input))),
        false => Box::new(input),
    })
}

/// The messages of a file of JSON lines. An error names its line.
struct JsonLines<R> {
    input: R,
    max_payload: usize,
    line: Vec<u8>,
    number: u64,
    doubts: Doubts,
}

#[derive(Deserialize)]
struct Line<'a> {
    subject: Option<String>,
    #[serde(borrow)]
    fields: Option<&'a RawValue>,
    /// How `tickwell sub` prints a payload that is not a JSON object.
    text: Option<String>,
    base64: Option<String>,
    /// Only `--speed` needs it, so anything may stand here.
    #[serde(borrow)]
    time: Option<&'a RawValue>,
    event: Option<serde_json::Value>,
}

enum Parsed {
    Blank,
    Message(Record),
    /// One that `sub` or `export` wrote, and the subject that it is about.
    Event(String, Option<String>),
}

impl<R: BufRead> JsonLines<R> {
    fn new(input: R, max_payload: usize) -> Self {
        Self { input, max_payload, line: Vec::new(), number: 0, doubts: Doubts::default() }
    }

    fn read(&mut self) -> Result<Option<Record>> {
        let limit = self.max_payload * MAX_ESCAPE_LEN + LINE_SLACK;
        loop {
            if let Some(record) = self.doubts.ready.pop_front() {
                return Ok(Some(record));
            }
            self.line.clear();
            self.number += 1;
            match self.input.by_ref().take(limit as u64).read_until(b'\n', &mut self.line)? {
                0 => {
                    self.doubts.settle();
                    return Ok(self.doubts.ready.pop_front());
                }
                length if length == limit => bail!("longer than the broker's max_payload"),
                _ => {}
            }
            match parse(&self.line, self.max_payload)? {
                Parsed::Blank => {}
                Parsed::Message(record) => self.doubts.take_message(record),
                Parsed::Event(event, subject) => self.doubts.take_event(&event, subject),
            }
        }
    }
}

impl<R: BufRead> Iterator for JsonLines<R> {
    type Item = Result<Record>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().with_context(|| format!("line {}", self.number)).transpose()
    }
}

fn parse(line: &[u8], max_payload: usize) -> Result<Parsed> {
    let text = str::from_utf8(line).context("not UTF-8 text")?.trim_start_matches('\u{feff}');
    if text.trim().is_empty() {
        return Ok(Parsed::Blank);
    }
    ensure!(text.trim_start().starts_with('{'), "{SHAPE}");
    ensure!(!text.contains("}\r{"), "the lines end in CR alone; save the file with LF or CRLF");
    let line: Line = serde_json::from_str(text.trim_end())
        .map_err(|error| anyhow!("{}; {SHAPE}", error.to_string().replace("line 1 ", "")))?;
    let payload = match (line.fields, line.text, line.base64) {
        (Some(fields), None, None) => {
            ensure!(fields.get().starts_with('{'), r#""fields" is not an object"#);
            fields.get().into()
        }
        (None, Some(text), None) => text.into_bytes(),
        (None, None, Some(text)) => {
            BASE64_STANDARD.decode(text).context(r#""base64" is not base64"#)?
        }
        (None, None, None) => {
            let event = line.event.context(r#"no "fields", "text" or "base64""#)?;
            return Ok(Parsed::Event(event.as_str().unwrap_or_default().into(), line.subject));
        }
        _ => bail!(r#"more than one of "fields", "text" and "base64""#),
    };
    let subject = line.subject.context(r#"no "subject""#)?;
    let time = match line.time.and_then(|time| serde_json::from_str(time.get()).ok()) {
        Some(Moment::At(time)) => Some(time),
        _ => None,
    };
    Ok(Parsed::Message(Record { time, ..Record::new(&subject, payload.into(), max_payload)? }))
}

/// Whatever the input, what is read can be published.
#[cfg(any(test, fuzzing))]
pub fn fuzz(bytes: &[u8]) {
    for record in JsonLines::new(bytes, 256).map_while(Result::ok) {
        assert!(crate::subject::is_literal(record.subject.as_bytes()));
        assert!(record.payload.len() <= 256);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    const GOOD: &str = r#"{"subject":"a.b","fields":{"p": 1.50,"n":18446744073709551615}}"#;

    fn read(text: impl AsRef<[u8]>) -> Result<Vec<Record>> {
        JsonLines::new(text.as_ref(), 100).collect()
    }

    #[test]
    fn payloads_keep_their_bytes_however_the_file_was_saved() {
        let records = read(format!("\u{feff}{GOOD}\r\n\r\n{{\"event\":\"start\"}}\n {GOOD}"));
        let record = || Record {
            subject: "a.b".into(),
            payload: r#"{"p": 1.50,"n":18446744073709551615}"#.into(),
            time: None,
        };
        assert_eq!(records.unwrap(), [record(), record()]);
    }

    #[test]
    fn a_bad_line_is_named_with_its_cause() {
        let large = format!(r#"{{"subject":"a","fields":{{"x":"{}"}}}}"#, "x".repeat(100));
        let endless = "x".repeat(2 * LINE_SLACK);
        let cases: [(&[u8], &str); 11] = [
            (br#"{"subject":"a","fields":{"#, "EOF while parsing an object at column 25"),
            (br#"{"fields":{}}"#, r#"no "subject""#),
            (br#"{"subject":"a"}"#, r#"no "fields""#),
            (br#"{"subject":"a","text":"","fields":{}}"#, "more than one of"),
            (br#"{"subject":"a","base64":"?"}"#, r#""base64" is not"#),
            (br#"{"subject":"a.*","fields":{}}"#, "a subject is words"),
            (br#"{"subject":"a","fields":[]}"#, r#""fields" is not an object"#),
            (b"{}\r{}", "the lines end in CR alone"),
            (b"\xff\xfe{\0", "not UTF-8 text"),
            (large.as_bytes(), "above the broker's max_payload"),
            (endless.as_bytes(), "longer than the broker's max_payload"),
        ];
        for (line, cause) in cases {
            let error = read([GOOD.as_bytes(), b"\n\n", line].concat()).unwrap_err();
            assert!(format!("{error:#}").starts_with(&format!("line 3: {cause}")), "{error:#}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]
        #[test]
        fn a_damaged_line_is_refused_or_fit_to_publish(at in 0..GOOD.len(), byte: u8) {
            let mut line = GOOD.as_bytes().to_vec();
            line[at] = byte;
            fuzz(&line);
        }
    }
}
