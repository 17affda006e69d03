//! What the made-up markets share: symbols, how busy each is, and the spelling of values.

use std::fmt::{self, Display};
use std::io::Write;

use fastrand::Rng;

/// A ticker of one to four letters or so: A to Z, then AA.
pub fn ticker(index: usize) -> String {
    let letter = char::from(b'A' + (index % 26) as u8);
    match index / 26 {
        0 => letter.to_string(),
        rest => format!("{}{letter}", ticker(rest - 1)),
    }
}

/// Picks symbols by Zipf's law: the nth busiest has 1/n of the messages of the busiest.
pub struct Zipf {
    running_totals: Vec<f64>,
    symbols_by_rank: Vec<usize>,
}

impl Zipf {
    pub fn new(symbols: usize, random: &mut Rng) -> Self {
        let mut running_totals = Vec::new();
        let mut total = 0.0;
        for rank in 1..=symbols {
            total += 1.0 / rank as f64;
            running_totals.push(total);
        }
        let mut symbols_by_rank = Vec::from_iter(0..symbols);
        random.shuffle(&mut symbols_by_rank);
        Self { running_totals, symbols_by_rank }
    }

    pub fn pick(&self, random: &mut Rng) -> usize {
        let point = random.f64() * self.running_totals[self.running_totals.len() - 1];
        self.symbols_by_rank[self.running_totals.partition_point(|&total| total < point)]
    }
}

/// A price, written with no trailing zeros, so that its length changes.
#[derive(Clone, Copy)]
pub struct Cents(pub i64);

impl Display for Cents {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        (self.0 as f64 / 100.0).fmt(out)
    }
}

/// Microseconds since 14:00 on a made-up day, written as RFC 3339.
#[derive(Clone, Copy)]
pub struct Time(pub u64);

impl Display for Time {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let seconds = self.0 / 1_000_000;
        let hour = (14 + seconds / 3600) % 24;
        let minute = seconds / 60 % 60;
        let micros = self.0 % 1_000_000;
        write!(out, "2026-03-02T{hour:02}:{minute:02}:{:02}.{micros:06}Z", seconds % 60)
    }
}

/// A JSON object that is being written. Names and texts must need no escapes.
pub struct Object(Vec<u8>);

impl Object {
    pub fn new() -> Self {
        Self(Vec::with_capacity(256))
    }

    pub fn message(kind: &str, sequence: u64) -> Self {
        Self::new().text("MdMsgType", kind).number("MdSeqNum", sequence)
    }

    pub fn number(self, name: &str, value: impl Display) -> Self {
        let mut out = self.name(name);
        write!(out, "{value}").expect("a Vec takes any write");
        Self(out)
    }

    pub fn text(self, name: &str, value: impl Display) -> Self {
        self.number(name, format_args!("\"{value}\""))
    }

    pub fn list(self, name: &str, items: impl IntoIterator<Item = Self>) -> Self {
        let items: Vec<Vec<u8>> = items.into_iter().map(Self::finish).collect();
        let mut out = self.name(name);
        out.push(b'[');
        out.extend(items.join(&b','));
        out.push(b']');
        Self(out)
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.0.push(b'}');
        self.0
    }

    fn name(self, name: &str) -> Vec<u8> {
        let mut out = self.0;
        out.extend_from_slice(if out.is_empty() { b"{\"" } else { b",\"" });
        out.extend_from_slice(name.as_bytes());
        out.extend_from_slice(b"\":");
        out
    }
}
