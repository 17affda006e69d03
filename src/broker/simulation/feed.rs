//! A publisher that remembers what was true at each sequence number.

use std::collections::BTreeMap;

use fastrand::Rng;
use serde_json::{Value, json};

/// Field values by name, or sizes by price.
pub type State = BTreeMap<String, u64>;

#[derive(Default)]
struct Instrument {
    state: Option<State>,
    seq: u64,
}

pub struct Feed {
    random: Rng,
    instruments: BTreeMap<String, Instrument>,
    pub truth: BTreeMap<(String, u64), State>,
    /// Subjects and payloads.
    pub published: Vec<(String, String)>,
}

impl Feed {
    pub fn new(random: Rng) -> Self {
        Self { random, instruments: BTreeMap::new(), truth: BTreeMap::new(), published: Vec::new() }
    }

    pub fn subjects() -> impl Iterator<Item = String> {
        ["quote", "book"].into_iter().flat_map(|kind| (0..6).map(move |n| format!("md.{kind}.{n}")))
    }

    fn any_subject(&mut self) -> String {
        self.random.choice(Vec::from_iter(Self::subjects())).unwrap()
    }

    /// A subject that an operator deletes. Its updates go on, and must reach no picture.
    pub fn withdraw(&mut self) -> String {
        self.any_subject()
    }

    pub fn next_messages(&mut self) -> Vec<(String, String)> {
        let messages: Vec<_> =
            (0..self.random.u8(1..6)).filter_map(|_| self.next_message()).collect();
        self.published.extend(messages.iter().cloned());
        messages
    }

    /// `None` is an update that is lost on its way to the broker.
    fn next_message(&mut self) -> Option<(String, String)> {
        let subject = self.any_subject();
        let (random, is_book) = (&mut self.random, subject.contains("book"));
        let instrument = self.instruments.entry(subject.clone()).or_default();
        instrument.seq += 1;
        let first_key = if is_book { b'1' } else { b'a' };
        let dice = random.u8(..100);
        let (msg_type, sent) = match &mut instrument.state {
            Some(_) if dice < 2 => {
                instrument.state = None;
                (["DELETE", "EXPIRE"][usize::from(dice)], State::new())
            }
            Some(state) if dice >= 8 => {
                let key = char::from(first_key + random.u8(..8)).to_string();
                let value = random.u64(..1200) / 100 * 97;
                if is_book && value == 0 {
                    state.remove(&key)
                } else {
                    state.insert(key.clone(), value)
                };
                let msg_type = if is_book {
                    "BOOK_UPDATE"
                } else {
                    ["QUOTE", "TRADE"][usize::from(dice / 90)]
                };
                (msg_type, State::from([(key, value)]))
            }
            state => {
                let image =
                    state.get_or_insert_with(|| State::from([(char::from(first_key).into(), 1)]));
                (if is_book { "BOOK_RECAP" } else { "RECAP" }, image.clone())
            }
        };
        let truth = instrument.state.clone().unwrap_or_default();
        self.truth.insert((subject.clone(), instrument.seq), truth);
        let mut message = json!({"MdMsgType": msg_type, "MdSeqNum": instrument.seq});
        if msg_type.starts_with("BOOK") {
            let level = |(price, size): (String, u64)| json!({"wPlPrice": price.parse::<u8>().ok(), "wPlSize": size});
            message["wPriceLevels"] = sent.into_iter().map(level).collect();
        } else {
            sent.into_iter().for_each(|(name, value)| message[name] = value.into());
        }
        (dice != 8).then(|| (subject, message.to_string()))
    }
}

/// Applies a message's fields or levels to `state`.
pub fn apply(state: &mut State, message: &Value) {
    for level in message["wPriceLevels"].as_array().into_iter().flatten() {
        let price = level["wPlPrice"].as_f64().unwrap().to_string();
        match level["wPlSize"].as_u64().unwrap() {
            0 => state.remove(&price),
            size => state.insert(price, size),
        };
    }
    for (name, value) in message.as_object().unwrap().iter().filter(|(name, _)| name.len() == 1) {
        state.insert(name.clone(), value.as_u64().unwrap());
    }
}
