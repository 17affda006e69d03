//! Feeds that go round their subjects in turn. A message is computed from its number, so a million
//! subjects need no recording.

use super::{Feed, Message};
use crate::wire::put_number;

/// The turns after which the prices and sizes of quotes repeat.
const QUOTE_PERIOD: u64 = 80 * 13 * 7;

pub struct InTurn {
    subjects: Vec<String>,
    payload: Payload,
}

enum Payload {
    Raw {
        size: usize,
    },
    /// bench/quotes.py writes the same fields, for the peers that do not speak NATS.
    Quotes {
        sides_by_turn: Vec<String>,
        rest_of_image: String,
    },
}

impl InTurn {
    pub fn raw(prefix: &str, subjects: usize, size: usize) -> Self {
        Self::new(prefix, subjects, Payload::Raw { size })
    }

    pub fn quotes(prefix: &str, subjects: usize) -> Self {
        let sides = |turn: u64| {
            let price = |cents: u64| (cents + turn % 80) as f64 / 100.0;
            let bid =
                format!(r#""wBidPrice":{},"wBidSize":{}"#, price(10110), 100 + turn % 13 * 100);
            let ask =
                format!(r#""wAskPrice":{},"wAskSize":{}"#, price(10112), 100 + turn % 7 * 100);
            format!(r#",{bid},{ask},"serial":"#)
        };
        let unchanging = |index: usize| match index % 3 {
            0 => format!(r#","wText{index}":"XNAS{index}""#),
            1 => format!(r#","wPrice{index}":{}.25"#, index + 100),
            _ => format!(r#","wVolume{index}":{}"#, index * 1000),
        };
        let sides_by_turn = (0..QUOTE_PERIOD).map(sides).collect();
        let rest_of_image = (0..32).map(unchanging).collect();
        Self::new(prefix, subjects, Payload::Quotes { sides_by_turn, rest_of_image })
    }

    fn new(prefix: &str, subjects: usize, payload: Payload) -> Self {
        let subjects = (0..subjects).map(|index| format!("{prefix}.S{index}")).collect();
        Self { subjects, payload }
    }
}

impl Feed for InTurn {
    fn subjects(&self) -> &[String] {
        &self.subjects
    }

    fn message<'a>(&'a self, number: u64, out: &'a mut Vec<u8>) -> Message<'a> {
        let turn = number / self.subjects.len() as u64;
        let subject = (number % self.subjects.len() as u64) as usize;
        out.clear();
        match &self.payload {
            Payload::Raw { size } => {
                // Each half of a byte of the number becomes a letter, which is quicker than digits.
                for halves in [number, number >> 4] {
                    let letters = (halves & 0x0f0f_0f0f_0f0f_0f0f) + 0x4141_4141_4141_4141;
                    out.extend_from_slice(&letters.to_le_bytes());
                }
                out.resize(*size, b'.');
            }
            Payload::Quotes { sides_by_turn, rest_of_image } => {
                out.extend_from_slice(match turn {
                    0 => br#"{"MdMsgType":"INITIAL","MdSeqNum":"#,
                    _ => br#"{"MdMsgType":"QUOTE","MdSeqNum":"#,
                });
                put_number(out, turn + 1);
                out.extend_from_slice(sides_by_turn[(turn % QUOTE_PERIOD) as usize].as_bytes());
                put_number(out, number);
                out.extend_from_slice(br#","nanos":"#);
                put_number(out, number * 1000);
                if turn == 0 {
                    out.extend_from_slice(rest_of_image.as_bytes());
                }
                out.push(b'}');
            }
        }
        Message { subject, payload: out }
    }

    fn first_on(&self, subject: usize) -> u64 {
        subject as u64
    }

    fn next_on_subject(&self, number: u64) -> u64 {
        number + self.subjects.len() as u64
    }
}
