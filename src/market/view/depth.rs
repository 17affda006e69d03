//! What an update does to the best levels of a book.
//!
//! Nothing is remembered of the levels that were sent. The side as it was is the side as it is,
//! with the update's few changes undone, so one walk from the best price ranks both.

use std::cmp::Ordering;

use smallvec::SmallVec;

use crate::market::book::{Book, Level, LevelChange, Side, Summary};

/// A level that the update touched: its price, and what it was if it could be seen.
type Touched = (f64, Option<Summary>);

pub fn is_visible(level: &Summary) -> bool {
    level.size.to_f64() > 0.0
}

/// `Less` if the first price is the better one.
fn rank(side: Side, left: f64, right: f64) -> Ordering {
    if side == Side::Bid { right.total_cmp(&left) } else { left.total_cmp(&right) }
}

/// Each price of a side that `changes` touched, once and best first.
fn touched(side: Side, changes: &[LevelChange]) -> SmallVec<[Touched; 8]> {
    let on_side = changes.iter().filter(|change| change.side == side && !change.is_market);
    let mut touched: SmallVec<[Touched; 8]> = on_side
        .filter_map(|change| {
            Some((change.before.or(change.after)?.price, change.before.filter(is_visible)))
        })
        .collect();
    // The sort is stable, so a price keeps what it was before its first change.
    touched.sort_by(|left, right| rank(side, left.0, right.0));
    touched.dedup_by_key(|(price, _)| *price);
    touched
}

/// Appends the changes that take a side's best `depth` levels from what they were to what they are.
pub fn put_changes(
    book: &Book,
    side: Side,
    depth: usize,
    changes: &[LevelChange],
    out: &mut Vec<LevelChange>,
) {
    let start = out.len();
    let mut touched = touched(side, changes).into_iter().peekable();
    let mut levels = book.levels(side).map(Level::summary).filter(is_visible).peekable();
    // How many levels the walk has passed, of the side as it was and as it is.
    let mut passed_before = 0;
    let mut passed_after = 0;
    while (passed_before < depth || passed_after < depth)
        && (touched.peek().is_some() || passed_before != passed_after)
    {
        let order = match (levels.peek(), touched.peek()) {
            (Some(level), Some(&(price, _))) => rank(side, level.price, price),
            (Some(_), None) => Ordering::Less,
            (None, Some(_)) => Ordering::Greater,
            (None, None) => break,
        };
        let is = levels.next_if(|_| order.is_le());
        let was = touched.next_if(|_| order.is_ge()).map_or(is, |(_, was)| was);
        let before = was.filter(|_| passed_before < depth).map(without_entries);
        let after = is.filter(|_| passed_after < depth).map(without_entries);
        passed_before += usize::from(was.is_some());
        passed_after += usize::from(is.is_some());
        if before != after {
            let (time, entries) = Default::default();
            out.push(LevelChange { side, is_market: false, before, after, time, entries });
        }
    }
    // Deletions come first, so that a reader never holds more than `depth` levels.
    out[start..].sort_by_key(|change| change.after.is_some());
}

fn without_entries(level: Summary) -> Summary {
    Summary { has_entries: false, ..level }
}
