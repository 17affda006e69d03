//! Order-by-order books. Each update adds, changes or removes one order.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::market::{Cents, Object, Time, Zipf, ticker};
use super::tape::{Loop, Tape};

/// The orders in a book at the start. It then stays near this.
const USUAL_ORDERS: usize = 500;
/// The furthest that an order lies from the middle, in cents.
const DEPTH: i64 = 100;

/// An image of each book, and then the updates.
pub fn record(prefix: &str, symbols: usize, updates: usize, seed: u64) -> Loop {
    let random = &mut Rng::with_seed(seed);
    let mut tape = Tape::default();
    let mut books = Vec::new();
    let mut now = Time(30 * 60 * 1_000_000);
    for index in 0..symbols {
        let book = Book::new(random);
        tape.add_subject(format!("{prefix}.BOOK.{}", ticker(index * 7)), &book.image(now).finish());
        books.push(book);
    }
    let zipf = Zipf::new(symbols, random);
    for _ in 0..updates {
        now.0 += random.u64(1..200);
        let index = zipf.pick(random);
        tape.add(index, &books[index].update(now, random).finish());
    }
    tape.into_loop()
}

#[derive(Clone, Copy)]
struct Order {
    id: u64,
    price: i64,
    size: i64,
}

impl Order {
    fn entry(self, action: char) -> Object {
        let entry = Object::new().text("wEntryId", self.id).text("wEntryAction", action);
        entry.number("wEntrySize", self.size)
    }
}

#[derive(Default, Clone, Copy)]
struct Level {
    size: i64,
    orders: i64,
}

struct Book {
    sequence: u64,
    /// Bids lie below this price, and asks above.
    middle: i64,
    last_id: u64,
    orders: Vec<Order>,
    levels: BTreeMap<i64, Level>,
}

impl Book {
    fn new(random: &mut Rng) -> Self {
        let mut book = Self {
            sequence: 1,
            middle: random.i64(2 * DEPTH..60_000),
            last_id: random.u64(1_000_000..900_000_000),
            orders: Vec::new(),
            levels: BTreeMap::new(),
        };
        for _ in 0..USUAL_ORDERS {
            book.add(random);
        }
        book
    }

    fn image(&self, now: Time) -> Object {
        let bids = self.levels.range(..self.middle).rev();
        let levels = bids.chain(self.levels.range(self.middle..)).map(|(&price, _)| {
            let orders = self.orders.iter().filter(|order| order.price == price);
            self.level(price, 'A').list("wPlEntries", orders.map(|order| order.entry('A')))
        });
        let image = Object::message("BOOK_INITIAL", self.sequence).text("wBookTime", now);
        image.list("wPriceLevels", levels)
    }

    fn update(&mut self, now: Time, random: &mut Rng) -> Object {
        // The fuller the book, the likelier it is that an order leaves.
        let (order, action) = if random.usize(..2 * USUAL_ORDERS) >= self.orders.len() {
            (self.add(random), 'A')
        } else if random.u8(..5) == 0 {
            (self.resize(random), 'U')
        } else {
            (self.remove(random), 'D')
        };
        let level_action = match (self.levels[&order.price].orders, action) {
            (0, _) => 'D',
            (1, 'A') => 'A',
            _ => 'U',
        };
        let level = self.level(order.price, level_action).list("wPlEntries", [order.entry(action)]);
        self.sequence += 1;
        let update = Object::message("BOOK_UPDATE", self.sequence).text("wBookTime", now);
        update.list("wPriceLevels", [level])
    }

    fn level(&self, price: i64, action: char) -> Object {
        let level = self.levels[&price];
        Object::new()
            .number("wPlPrice", Cents(price))
            .text("wPlSide", if price < self.middle { 'B' } else { 'A' })
            .text("wPlAction", action)
            .number("wPlSize", level.size)
            .number("wPlNumEntries", level.orders)
    }

    /// Most orders come near the middle.
    fn add(&mut self, random: &mut Rng) -> Order {
        let distance = 1 + (random.f64().powi(3) * DEPTH as f64) as i64;
        let price = self.middle + if random.bool() { distance } else { -distance };
        self.last_id += random.u64(1..50);
        let order = Order { id: self.last_id, price, size: 100 * random.i64(1..20) };
        self.orders.push(order);
        self.change_level(price, order.size, 1);
        order
    }

    fn resize(&mut self, random: &mut Rng) -> Order {
        let index = random.usize(..self.orders.len());
        let before = self.orders[index];
        let after = Order { size: random.i64(1..=before.size), ..before };
        self.orders[index] = after;
        self.change_level(after.price, after.size - before.size, 0);
        after
    }

    fn remove(&mut self, random: &mut Rng) -> Order {
        let order = self.orders.swap_remove(random.usize(..self.orders.len()));
        self.change_level(order.price, -order.size, -1);
        order
    }

    fn change_level(&mut self, price: i64, size: i64, orders: i64) {
        let level = self.levels.entry(price).or_default();
        level.size += size;
        level.orders += orders;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn every_level_agrees_with_the_orders_sent_so_far() {
        let mut levels: HashMap<(usize, String), HashMap<String, i64>> = HashMap::new();
        for (subject, fields) in record("md", 3, 10_000, 7).parsed() {
            for level in fields["wPriceLevels"].as_array().unwrap() {
                let orders = levels.entry((subject, level["wPlPrice"].to_string())).or_default();
                assert_eq!(level["wPlAction"] == "A", orders.is_empty());
                let entries = level["wPlEntries"].as_array().unwrap();
                assert!(entries.len() == 1 || fields["MdMsgType"] == "BOOK_INITIAL");
                for entry in entries {
                    let id = entry["wEntryId"].to_string();
                    assert_eq!(orders.remove(&id).is_none(), entry["wEntryAction"] == "A");
                    if entry["wEntryAction"] != "D" {
                        orders.insert(id, entry["wEntrySize"].as_i64().unwrap());
                    }
                }
                assert_eq!(level["wPlAction"] == "D", orders.is_empty());
                assert_eq!(level["wPlSize"], orders.values().sum::<i64>());
                assert_eq!(level["wPlNumEntries"], orders.len());
            }
        }
    }
}
