//! A made-up share whose book drifts at random, and the messages that a feed handler would send.

use std::collections::VecDeque;

use serde_json::{Value, json};

const DEPTH: usize = 10;
const FEED_NAME: &str = "SIMULATED";

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Bid,
    Ask,
}

/// Each instrument has two subjects, numbered apart.
#[derive(Clone, Copy, PartialEq)]
pub enum Topic {
    Quote,
    Book,
}

pub struct Instrument {
    pub symbol: &'static str,
    /// In cents, like `best_bid`. The best ask is one cent above the best bid.
    open: i64,
    best_bid: i64,
    /// By side, best first, one level for each cent.
    sizes: [VecDeque<u32>; 2],
    volume: u64,
    /// The last sequence number of each topic.
    numbers: [u32; 2],
}

fn lot() -> u32 {
    100 * fastrand::u32(1..=30)
}

impl Instrument {
    pub fn new(symbol: &'static str, open: i64) -> Self {
        let sizes = [(); 2].map(|()| std::iter::repeat_with(lot).take(DEPTH).collect());
        Self { symbol, open, best_bid: open, sizes, volume: 0, numbers: [1; 2] }
    }

    pub fn subject(&self, topic: Topic) -> String {
        let end = if topic == Topic::Book { ".book" } else { "" };
        format!("md.demo.{}{end}", self.symbol)
    }

    /// The whole of a topic, as its first message or as a recap.
    pub fn image(&self, topic: Topic, recap: bool) -> Value {
        let kind = if recap { "RECAP" } else { "INITIAL" };
        let mut image = json!({
            "MdMsgType": if topic == Topic::Book { format!("BOOK_{kind}") } else { kind.into() },
            "MdSeqNum": self.numbers[topic as usize],
            "MdFeedName": FEED_NAME,
            "wSymbol": self.symbol,
        });
        if topic == Topic::Book {
            let side = |side| (0..DEPTH).map(move |rank| self.level(side, rank, "A"));
            image["wPriceLevels"] = side(Side::Bid).chain(side(Side::Ask)).collect();
        } else {
            image["wOpenPrice"] = (self.open as f64 / 100.0).into();
            image["wTotalVolume"] = self.volume.into();
            self.add_quote(&mut image);
        }
        image
    }

    /// One change in the market, as the messages that tell of it.
    pub fn step(&mut self) -> Vec<(Topic, Value)> {
        let mut messages = Vec::new();
        let levels = if fastrand::u8(..30) == 0 {
            // The further the price is from the open, the likelier a move back.
            let rises = fastrand::i64(-200..200) >= self.best_bid - self.open;
            let taken = if rises { Side::Ask } else { Side::Bid };
            messages.push((Topic::Quote, self.trade(taken)));
            self.shift(taken)
        } else {
            let side = if fastrand::bool() { Side::Bid } else { Side::Ask };
            let rank = fastrand::usize(..DEPTH).min(fastrand::usize(..DEPTH));
            self.sizes[side as usize][rank] = lot();
            vec![self.level(side, rank, "U")]
        };
        let mut update = self.begin(Topic::Book, "BOOK_UPDATE");
        update["wPriceLevels"] = levels.into();
        let mut quote = self.begin(Topic::Quote, "QUOTE");
        self.add_quote(&mut quote);
        messages.extend([(Topic::Book, update), (Topic::Quote, quote)]);
        messages
    }

    fn begin(&mut self, topic: Topic, kind: &str) -> Value {
        let number = &mut self.numbers[topic as usize];
        *number = number.wrapping_add(1);
        json!({"MdMsgType": kind, "MdSeqNum": *number})
    }

    fn price(&self, side: Side, rank: usize) -> f64 {
        let offset = if side == Side::Bid { -(rank as i64) } else { 1 + rank as i64 };
        (self.best_bid + offset) as f64 / 100.0
    }

    fn level(&self, side: Side, rank: usize, action: &str) -> Value {
        json!({
            "wPlSide": if side == Side::Bid { "B" } else { "A" },
            "wPlPrice": self.price(side, rank),
            "wPlAction": action,
            "wPlSize": if action == "D" { 0 } else { self.sizes[side as usize][rank] },
        })
    }

    fn add_quote(&self, message: &mut Value) {
        message["wBidPrice"] = self.price(Side::Bid, 0).into();
        message["wBidSize"] = self.sizes[Side::Bid as usize][0].into();
        message["wAskPrice"] = self.price(Side::Ask, 0).into();
        message["wAskSize"] = self.sizes[Side::Ask as usize][0].into();
    }

    /// A trade for all of the best level of `taken`.
    fn trade(&mut self, taken: Side) -> Value {
        let size = self.sizes[taken as usize][0];
        self.volume += u64::from(size);
        let mut trade = self.begin(Topic::Quote, "TRADE");
        trade["wTradePrice"] = self.price(taken, 0).into();
        trade["wTradeVolume"] = size.into();
        trade["wTotalVolume"] = self.volume.into();
        trade
    }

    /// Moves the market one cent into `taken`, and returns the levels that changed.
    fn shift(&mut self, taken: Side) -> Vec<Value> {
        let (other, cents) = if taken == Side::Ask { (Side::Bid, 1) } else { (Side::Ask, -1) };
        let mut levels = vec![self.level(taken, 0, "D"), self.level(other, DEPTH - 1, "D")];
        self.best_bid += cents;
        self.sizes[taken as usize].pop_front();
        self.sizes[taken as usize].push_back(lot());
        self.sizes[other as usize].pop_back();
        self.sizes[other as usize].push_front(lot());
        levels.extend([self.level(taken, DEPTH - 1, "A"), self.level(other, 0, "A")]);
        levels
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::market::book::Book;
    use crate::market::dictionary::Dictionary;
    use crate::market::field::Fields;
    use crate::market::testing::{pack, unpack};

    #[test]
    fn the_updates_add_up_to_the_recap() {
        fastrand::seed(7);
        let dictionary = Dictionary::standard();
        let folded = |messages: &[Value]| {
            let (mut book, mut packed) = (Book::default(), Vec::new());
            for (index, message) in messages.iter().enumerate() {
                book.apply(Fields::new(&pack(message, &dictionary)), index == 0).unwrap();
            }
            book.write(&mut packed);
            unpack(&packed, &dictionary)
        };
        let mut instrument = Instrument::new("A", 5000);
        let mut messages = vec![instrument.image(Topic::Book, false)];
        let steps = (0..1000).flat_map(|_| instrument.step());
        messages.extend(steps.filter(|step| step.0 == Topic::Book).map(|step| step.1));
        assert!(instrument.volume > 0);
        assert_eq!(folded(&messages), folded(&[instrument.image(Topic::Book, true)]));
    }
}
