//! Top-of-book quotes and trades, as an equities feed sends them: each update has only what changed.

use fastrand::Rng;

use super::market::{Cents, Object, Time, Zipf, ticker};
use super::tape::{Loop, Tape};

const SOURCES: [&str; 3] = ["NYSE", "NASDAQ", "ARCA"];
const VENUES: [&str; 6] = ["N", "Q", "P", "BATS", "EDGX", "IEX"];
const BID_FIELDS: [&str; 3] = ["wBidPrice", "wBidSize", "wBidPartId"];
const ASK_FIELDS: [&str; 3] = ["wAskPrice", "wAskSize", "wAskPartId"];

/// An image of each symbol, and then the updates.
pub fn record(prefix: &str, symbols: usize, updates: usize, seed: u64) -> Loop {
    let random = &mut Rng::with_seed(seed);
    let mut tape = Tape::default();
    let mut stocks = Vec::new();
    let mut now = Time(30 * 60 * 1_000_000);
    for index in 0..symbols {
        let stock = Stock::new(random);
        let ticker = ticker(index * 7);
        let subject = format!("{prefix}.{}.{ticker}", SOURCES[index % SOURCES.len()]);
        tape.add_subject(subject, &stock.image(&ticker, now, random).finish());
        stocks.push(stock);
    }
    let zipf = Zipf::new(symbols, random);
    for _ in 0..updates {
        now.0 += random.u64(1..200);
        let index = zipf.pick(random);
        let stock = &mut stocks[index];
        stock.sequence += 1;
        let update = match random.u8(..10) {
            0 => stock.trade(now, random),
            _ => stock.quote(now, random),
        };
        tape.add(index, &update.finish());
    }
    tape.into_loop()
}

/// Prices are in cents.
struct Stock {
    sequence: u64,
    close: i64,
    bid: i64,
    ask: i64,
    high: i64,
    low: i64,
    volume: i64,
    turnover: i64,
}

fn size(random: &mut Rng) -> i64 {
    match random.u8(..10) {
        0 => random.i64(1..100),
        1 => 100 * random.i64(10..400),
        _ => 100 * random.i64(1..15),
    }
}

fn venue(random: &mut Rng) -> &'static str {
    VENUES[random.usize(..VENUES.len())]
}

fn with_side(quote: Object, names: [&str; 3], price: i64, random: &mut Rng) -> Object {
    let [price_name, size_name, venue_name] = names;
    let quote = quote.number(price_name, Cents(price)).number(size_name, size(random));
    if random.bool() { quote.text(venue_name, venue(random)) } else { quote }
}

impl Stock {
    fn new(random: &mut Rng) -> Self {
        let close = random.i64(200..60_000);
        let volume = size(random);
        Self {
            sequence: 1,
            close,
            bid: close - 1,
            ask: close + 1,
            high: close,
            low: close,
            volume,
            turnover: volume * close,
        }
    }

    fn image(&self, ticker: &str, now: Time, random: &mut Rng) -> Object {
        let close = Cents(self.close);
        Object::message("INITIAL", self.sequence)
            .text("wIssueSymbol", ticker)
            .text("wDescription", format_args!("{ticker} Holdings Inc"))
            .text("wCurrency", "USD")
            .number("wLotSize", 100)
            .text("wSecurityStatus", "Normal")
            .text("wSecurityStatusTime", now)
            .number("wPrevClosePrice", close)
            .number("wOpenPrice", close)
            .text("wTradeTime", now)
            .text("wTradeId", "T1")
            .number("wTotalVolume", self.volume)
            .number("wTotalValue", Cents(self.turnover))
            .number("wAskSize", size(random))
            .number("wAskPrice", Cents(self.ask))
            .number("wAskHigh", Cents(self.ask))
            .number("wAskLow", Cents(self.ask))
            .number("wLowPrice", close)
            .number("wHighPrice", close)
            .text("wQuoteTime", now)
            .text("wQuoteQualifier", "Normal")
            .number("wVwap", close)
            .number("wNetChange", 0)
            .number("wPctChange", 0)
            .text("wBidPartId", venue(random))
            .text("wAskPartId", venue(random))
            .number("wBidSize", size(random))
            .number("wBidPrice", Cents(self.bid))
            .number("wBidHigh", Cents(self.bid))
            .number("wBidLow", Cents(self.bid))
            .text("wSaleCondition", "@")
            .text("wTradePartId", venue(random))
            .number("wTradeVolume", self.volume)
            .number("wTradePrice", close)
            .text("wTradeDate", "2026-03-02")
            .number("wEntitleCode", 1)
            .text("wPubId", "equities-1")
    }

    /// A size alone, one side or both.
    fn quote(&mut self, now: Time, random: &mut Rng) -> Object {
        let mut quote = Object::message("QUOTE", self.sequence);
        let shape = random.u8(..10);
        if shape < 3 {
            let name = if random.bool() { "wBidSize" } else { "wAskSize" };
            quote = quote.number(name, size(random));
        }
        if matches!(shape, 3 | 4 | 7..) {
            self.bid = (self.ask - random.i64(1..6)).max(1);
            quote = with_side(quote, BID_FIELDS, self.bid, random);
        }
        if shape >= 5 {
            self.ask = self.bid + random.i64(1..6);
            quote = with_side(quote, ASK_FIELDS, self.ask, random);
        }
        quote.text("wQuoteTime", now)
    }

    fn trade(&mut self, now: Time, random: &mut Rng) -> Object {
        let price = if random.bool() { self.bid } else { self.ask };
        let shares = size(random);
        self.volume += shares;
        self.turnover += shares * price;
        let mut trade = Object::message("TRADE", self.sequence)
            .number("wTradePrice", Cents(price))
            .number("wTradeVolume", shares)
            .text("wTradePartId", venue(random))
            .text("wTradeId", format_args!("T{}", self.sequence))
            .number("wTotalVolume", self.volume)
            .text("wTradeTime", now);
        if shares < 100 {
            trade = trade.text("wSaleCondition", "@ I");
        }
        if random.bool() {
            let average = (self.turnover * 100 / self.volume) as f64 / 10_000.0;
            trade = trade.number("wVwap", average).number("wNetChange", Cents(price - self.close));
        }
        if price > self.high {
            self.high = price;
            trade = trade.number("wHighPrice", Cents(price));
        } else if price < self.low {
            self.low = price;
            trade = trade.number("wLowPrice", Cents(price));
        }
        trade
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_feed_has_the_shape_that_the_manual_gives() {
        let messages = record("md", 100, 20_000, 7).parsed();
        let of_type = |kind| messages.iter().filter(move |(_, fields)| fields["MdMsgType"] == kind);
        let field_counts = |kind| -> BTreeSet<usize> {
            of_type(kind).map(|(_, fields)| fields.as_object().unwrap().len()).collect()
        };
        assert_eq!(field_counts("INITIAL"), BTreeSet::from([38]));
        assert_eq!(field_counts("QUOTE"), BTreeSet::from_iter(4..=9));
        assert_eq!(field_counts("TRADE"), BTreeSet::from_iter(8..=12));
        assert!((1800..2200).contains(&of_type("TRADE").count()));

        let mut counts = [0; 100];
        for (subject, fields) in &messages {
            counts[*subject] += 1;
            assert_eq!(fields["MdSeqNum"], counts[*subject]);
            let image = &messages[*subject].1;
            assert!(fields.as_object().unwrap().keys().all(|name| image.get(name).is_some()));
        }
        counts.sort_unstable();
        assert!((8..13).contains(&(counts[99] / counts[90])), "{counts:?}");
    }

    #[test]
    fn the_seed_decides_the_feed() {
        let feed = |seed| record("md", 5, 50, seed).parsed();
        assert_eq!(feed(1), feed(1));
        assert_ne!(feed(1), feed(2));
    }
}
