//! Feed handlers: what each knows of its subjects, and the messages that it sends.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

/// An update sets one of these in turn, so that a lost one shows for a while.
const FIELDS: [&str; 5] = ["wBidPrice", "wAskPrice", "wBidSize", "wAskSize", "wTradePrice"];

/// Where a feed publishes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry {
    Node(usize),
    /// Straight to the nats-server.
    Bus,
}

/// One subject as a feed has it.
#[derive(Clone, Default)]
pub struct Instrument {
    pub subject: String,
    pub number: u64,
    pub is_deleted: bool,
}

pub struct Feed {
    pub id: u64,
    pub entry: Entry,
    pub moves: u32,
    pub instruments: Vec<Instrument>,
    /// Its messages have `MdSeqNum` and `MamaSenderId`.
    pub is_numbered: bool,
    /// Tells its values from another feed's, unless the two are lines of one.
    pub base: u64,
    /// The instruments that it owes an image.
    pub owed: BTreeSet<usize>,
    /// A node has gone with messages of its, so it sends every image as soon as it can.
    pub must_start_afresh: bool,
}

impl Feed {
    pub fn state(&self, instrument: usize) -> Map<String, Value> {
        let last = self.instruments[instrument].number;
        let recent = last.saturating_sub(FIELDS.len() as u64 - 1)..=last;
        recent.map(|number| self.change(number)).collect()
    }

    fn change(&self, number: u64) -> (String, Value) {
        (FIELDS[number as usize % FIELDS.len()].into(), (self.base + number).into())
    }

    fn message(&self, kind: &str, instrument: usize, fields: Map<String, Value>) -> Value {
        let mut message = json!({"MdMsgType": kind});
        if self.is_numbered {
            message["MdSeqNum"] = self.instruments[instrument].number.into();
            message["MamaSenderId"] = self.id.into();
        }
        message.as_object_mut().unwrap().extend(fields);
        message
    }

    pub fn recap(&self, instrument: usize) -> Value {
        match self.instruments[instrument].is_deleted {
            true => self.message("DELETE", instrument, Map::new()),
            false => self.message("RECAP", instrument, self.state(instrument)),
        }
    }

    /// Moves the market on, and says so with an image if `as_image` or if it must.
    pub fn advance(&mut self, instrument: usize, as_image: bool) -> Value {
        let Instrument { number, is_deleted, .. } = &mut self.instruments[instrument];
        *number += 1;
        let number = *number;
        if std::mem::take(is_deleted) || as_image || number == 1 {
            return self.recap(instrument);
        }
        self.message("QUOTE", instrument, Map::from_iter([self.change(number)]))
    }

    pub fn delete(&mut self, instrument: usize) -> Value {
        self.instruments[instrument].number += 1;
        self.instruments[instrument].is_deleted = true;
        self.recap(instrument)
    }

    pub fn note_asked(&mut self, subject: &str) {
        let is_it = |known: &Instrument| known.subject == subject && known.number > 0;
        self.owed.extend(self.instruments.iter().position(is_it));
    }

    pub fn owe_all(&mut self) {
        self.owed.extend((0..self.instruments.len()).filter(|&at| self.instruments[at].number > 0));
    }
}
