//! Reads the files that `replay` publishes.

use std::io::{self, BufRead, BufReader, Read};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use flate2::bufread::MultiGzDecoder;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::client;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// Room in a line for the subject, and for keys that are not published.
const LINE_SLACK: usize = 64 * 1024;

#[derive(Debug, PartialEq)]
pub struct Record {
    pub subject: String,
    pub payload: Bytes,
}

/// Unzips `input` if it is gzipped.
pub fn unzipped(input: impl Read + Send + 'static) -> io::Result<Box<dyn BufRead + Send>> {
    let mut input = BufReader::with_capacity(64 * 1024, input);
    Ok(match input.fill_buf()?.starts_with(&GZIP_MAGIC) {
        true => Box::new(BufReader::with_capacity(64 * 1024, MultiGzDecoder::new(input))),
        false => Box::new(input),
    })
}

/// The messages of a file of JSON lines. An error names its line.
pub struct JsonLines<R> {
    input: R,
    max_payload: usize,
    line: Vec<u8>,
    number: u64,
}

#[derive(Deserialize)]
struct Line<'a> {
    subject: Option<String>,
    #[serde(borrow)]
    fields: Option<&'a RawValue>,
    event: Option<serde::de::IgnoredAny>,
}

impl<R: BufRead> JsonLines<R> {
    pub fn new(input: R, max_payload: usize) -> Self {
        Self { input, max_payload, line: Vec::new(), number: 0 }
    }

    fn read(&mut self) -> Result<Option<Record>> {
        let limit = self.max_payload + LINE_SLACK;
        loop {
            self.line.clear();
            self.number += 1;
            match self.input.by_ref().take(limit as u64).read_until(b'\n', &mut self.line)? {
                0 => return Ok(None),
                length if length == limit => bail!("longer than the broker's max_payload"),
                _ => {}
            }
            if let Some(record) = parse(&self.line)? {
                ensure!(record.payload.len() <= self.max_payload, "above the broker's max_payload");
                return Ok(Some(record));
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

/// A blank line holds no message, and nor does an event that `tickwell sub` printed.
fn parse(line: &[u8]) -> Result<Option<Record>> {
    let text = str::from_utf8(line).context("not UTF-8 text")?.trim_start_matches('\u{feff}');
    if text.trim().is_empty() {
        return Ok(None);
    }
    ensure!(text.trim_start().starts_with('{'), r#"expected {{"subject":…,"fields":{{…}}}}"#);
    let line: Line = serde_json::from_str(text.trim_end())
        .map_err(|error| anyhow!(error.to_string().replace("at line 1 column", "at column")))?;
    if line.event.is_some() && line.fields.is_none() {
        return Ok(None);
    }
    let subject = line.subject.context(r#"no "subject""#)?;
    let subject = client::literal(&subject).map_err(|complaint| anyhow!(complaint))?;
    let fields = line.fields.context(r#"no "fields""#)?.get();
    ensure!(fields.starts_with('{'), r#""fields" is not an object"#);
    Ok(Some(Record { subject, payload: Bytes::copy_from_slice(fields.as_bytes()) }))
}

/// Whatever the input, what is read can be published.
#[cfg(any(test, fuzzing))]
pub fn fuzz(bytes: &[u8]) {
    for record in JsonLines::new(bytes, 256).map_while(Result::ok) {
        assert!(crate::subject::is_literal(record.subject.as_bytes()));
        assert!(record.payload.starts_with(b"{") && record.payload.len() <= 256);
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
        };
        assert_eq!(records.unwrap(), [record(), record()]);
    }

    #[test]
    fn a_bad_line_is_named_with_its_cause() {
        let large = format!(r#"{{"subject":"a","fields":{{"x":"{}"}}}}"#, "x".repeat(100));
        let endless = "x".repeat(2 * LINE_SLACK);
        let cases: [(&[u8], &str); 8] = [
            (br#"{"subject":"a","fields":{"#, "EOF while parsing an object at column 25"),
            (br#"{"fields":{}}"#, r#"no "subject""#),
            (br#"{"subject":"a"}"#, r#"no "fields""#),
            (br#"{"subject":"a.*","fields":{}}"#, "a subject is words"),
            (br#"{"subject":"a","fields":[]}"#, r#""fields" is not an object"#),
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
