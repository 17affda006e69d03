//! An image as a person reads it: its fields in a list, and a book's levels as a ladder.

use console::style;
use serde_json::{Map, Value};

use super::text::{self, cell};
use crate::market::book::{Book, MAX_PRICE_DECIMALS};
use crate::market::dictionary::Dictionary;
use crate::market::field::Fields;
use crate::market::header::Header;
use crate::market::{self, Encoding};

const LEVELS: &str = "wPriceLevels";
const BAR_WIDTH: f64 = 20.0;

struct Level {
    ask: bool,
    price: f64,
    size: f64,
    entries: String,
}

/// Draws a payload, unless it is no JSON object.
pub fn draw(payload: &[u8], depth: usize) -> Option<String> {
    let fields: Map<String, Value> = serde_json::from_slice(payload).ok()?;
    let levels = levels(payload);
    let others = fields.iter().filter(|(name, _)| levels.is_none() || *name != LEVELS);
    let list = text::table(&["FIELD", "VALUE"], 2, others.map(|(k, v)| vec![k.clone(), cell(v)]));
    Some(match levels {
        Some(levels) => format!("{list}\n\n{}", ladder(levels, depth)),
        None => list,
    })
}

/// The levels that a screen would show, if this is a book. One that was never updated is served as
/// it was published, in any form and with defaults left out, so it goes through the book's rules.
fn levels(payload: &[u8]) -> Option<Vec<Level>> {
    let (dictionary, mut book) = (Dictionary::standard(), Book::new(MAX_PRICE_DECIMALS));
    let (mut packed, mut explicit, mut json) = (Vec::new(), Vec::new(), Vec::new());
    market::decode(payload, &dictionary, &mut packed).ok()?;
    Header::read(Fields::new(&packed)).ok()?.msg_type.filter(|kind| kind.is_book())?;
    book.apply(Fields::new(&packed), true).ok()?;
    book.write(&mut explicit);
    Encoding::Json.encode(Fields::new(&explicit), &dictionary, &mut json);
    let book: Value = serde_json::from_slice(&json).ok()?;
    Some(book[LEVELS].as_array().into_iter().flatten().filter_map(visible).collect())
}

fn visible(level: &Value) -> Option<Level> {
    Some(Level {
        ask: level["wPlSide"] == "A",
        price: level["wPlPrice"].as_f64()?,
        size: level["wPlSize"].as_f64().filter(|&size| size > 0.0)?,
        entries: cell(&level["wPlNumEntries"]),
    })
}

/// Asks above bids, the highest price on top, so that the best of each meet in the middle.
fn ladder(mut levels: Vec<Level>, depth: usize) -> String {
    levels.sort_by(|a, b| b.ask.cmp(&a.ask).then(b.price.total_cmp(&a.price)));
    let asks = levels.partition_point(|level| level.ask);
    let shown = &levels[asks.saturating_sub(depth)..levels.len().min(asks.saturating_add(depth))];
    let price_decimals = decimals(shown.iter().map(|level| level.price));
    let size_decimals = decimals(shown.iter().map(|level| level.size));
    let rows = shown.iter().map(|level| {
        let size = format!("{:.size_decimals$}", level.size);
        let (bid, ask) = if level.ask { (String::new(), size) } else { (size, String::new()) };
        vec![bid, format!("{:.price_decimals$}", level.price), ask, level.entries.clone()]
    });
    let table = text::table(&["BID", "PRICE", "ASK", "ORDERS"], 0, rows);
    let mut lines: Vec<_> = table.lines().map(str::to_owned).collect();
    let largest = shown.iter().map(|level| level.size).fold(0.0, f64::max);
    for (line, level) in lines[1..].iter_mut().zip(shown) {
        let bar = style("█".repeat((level.size / largest * BAR_WIDTH).ceil() as usize));
        *line += &format!("  {}", if level.ask { bar.red() } else { bar.green() });
    }
    if shown.len() < levels.len() {
        lines.push(format!("{} more levels; see --depth", levels.len() - shown.len()));
    }
    lines.join("\n")
}

/// The decimals that the most exact of `numbers` needs, so that a column lines up.
fn decimals(numbers: impl Iterator<Item = f64>) -> usize {
    let needed = |number: f64| number.to_string().split('.').nth(1).map_or(0, str::len);
    numbers.map(needed).max().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn best_prices_meet_in_the_middle() {
        let levels = [
            json!({"wPlPrice": 99, "wPlSize": 1}),
            json!({"wPlPrice": 101.25, "wPlSide": "A", "wPlSize": 2, "wPlNumEntries": 3}),
            json!({"wPlPrice": 100.5, "wPlSide": "B", "wPlSize": 0.5}),
            json!({"wPlPrice": 101, "wPlSide": "A", "wPlSize": 0}),
            json!({"wPlPrice": 103, "wPlSide": "A", "wPlSize": 7}),
        ];
        let book = json!({"MdMsgType": "BOOK_INITIAL", "wPriceLevels": levels});
        let drawn = draw(book.to_string().as_bytes(), 1).unwrap();
        let expected = [
            "FIELD      VALUE",
            "MdMsgType  BOOK_INITIAL",
            "",
            "BID   PRICE  ASK  ORDERS",
            "     101.25  2.0       3  ████████████████████",
            "0.5  100.50            1  █████",
            "2 more levels; see --depth",
        ];
        assert_eq!(console::strip_ansi_codes(&drawn), expected.join("\n"));
    }
}
