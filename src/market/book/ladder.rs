//! One side's priced levels, best first.
//!
//! They lie in short sorted runs. Finding a level is one search for its run and one in it, a change
//! moves part of one run, and the levels of an image, which come best first, are only appended.

use super::level::{Level, Rank};

/// The most levels in a run.
const FULL: usize = 64;
/// Appending and joining fill a run this far, so that the next insertion does not split it.
const FILLED: usize = 48;
/// A shorter run is joined to its neighbour.
const SPARSE: usize = 8;

#[derive(Debug)]
struct Run {
    /// No level here ranks after this, and all in later runs do.
    bound: Rank,
    levels: Vec<Level>,
}

#[derive(Debug, Default)]
pub struct Ladder {
    runs: Vec<Run>,
    len: usize,
    /// Levels that the runs have room for.
    capacity: usize,
}

/// Where a level is, or belongs. It holds until the ladder next gains or loses one.
#[derive(Clone, Copy)]
pub struct Place {
    /// One past the last for a level that ranks after every bound.
    run: usize,
    offset: usize,
}

/// How many of a run's levels rank before `rank`. A run is seldom in the processor's cache, and a
/// binary search would wait for memory at each step. This reads in two rounds.
#[inline(always)]
fn count_before(levels: &[Level], rank: Rank) -> usize {
    const GROUP: usize = 8;
    let (groups, _) = levels.as_chunks::<GROUP>();
    let start = GROUP * groups.iter().filter(|group| group[GROUP - 1].rank < rank).count();
    start + levels[start..].iter().take(GROUP).filter(|level| level.rank < rank).count()
}

impl Ladder {
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Without what the levels themselves point to.
    #[inline]
    pub fn heap_bytes(&self) -> usize {
        self.capacity * size_of::<Level>() + self.runs.capacity() * size_of::<Run>()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Level> {
        self.runs.iter().flat_map(|run| &run.levels)
    }

    #[inline(always)]
    pub fn find(&mut self, rank: Rank) -> (Place, Option<&mut Level>) {
        if self.runs.last().is_none_or(|last| last.bound < rank) {
            return (Place { run: self.runs.len(), offset: 0 }, None);
        }
        let run = self.runs.partition_point(|run| run.bound < rank);
        let levels = &mut self.runs[run].levels;
        let offset = count_before(levels, rank);
        (Place { run, offset }, levels.get_mut(offset).filter(|level| level.rank == rank))
    }

    #[inline(always)]
    pub fn insert(&mut self, place: Place, level: Level) {
        self.len += 1;
        if place.run < self.runs.len() {
            return self.insert_inside(place, level);
        }
        if self.runs.last().is_none_or(|last| last.levels.len() >= FILLED) {
            // The first run grows by itself, since most books are small.
            let levels = Vec::with_capacity(if self.runs.is_empty() { 0 } else { FULL });
            self.capacity += levels.capacity();
            self.runs.push(Run { bound: level.rank, levels });
        }
        let last = self.runs.last_mut().expect("there is a run");
        self.capacity -= last.levels.capacity();
        last.bound = level.rank;
        last.levels.push(level);
        self.capacity += last.levels.capacity();
    }

    #[inline]
    fn insert_inside(&mut self, Place { mut run, mut offset }: Place, level: Level) {
        if self.runs[run].levels.len() == FULL {
            self.split(run);
            if offset >= FULL / 2 {
                run += 1;
                offset -= FULL / 2;
            }
        }
        let levels = &mut self.runs[run].levels;
        self.capacity -= levels.capacity();
        levels.insert(offset, level);
        self.capacity += levels.capacity();
    }

    #[cold]
    fn split(&mut self, run: usize) {
        let first = &mut self.runs[run];
        let mut second = Run { bound: first.bound, levels: Vec::with_capacity(FULL) };
        second.levels.extend(first.levels.drain(FULL / 2..));
        first.bound = first.levels[FULL / 2 - 1].rank;
        self.capacity += second.levels.capacity();
        self.runs.insert(run + 1, second);
    }

    #[inline]
    pub fn remove(&mut self, Place { run, offset }: Place) {
        let levels = &mut self.runs[run].levels;
        levels.remove(offset);
        self.len -= 1;
        if levels.len() < SPARSE && self.runs.len() > 1 {
            self.join(run);
        }
    }

    /// Joins a sparse run to a neighbour that has room, or drops it if it is empty.
    #[cold]
    fn join(&mut self, run: usize) {
        let len = |run: usize| self.runs[run].levels.len();
        let fit =
            |&first: &usize| first + 1 < self.runs.len() && len(first) + len(first + 1) <= FILLED;
        if len(run) == 0 {
            self.capacity -= self.runs.remove(run).levels.capacity();
        } else if let Some(first) = [run.saturating_sub(1), run].into_iter().find(fit) {
            let second = self.runs.remove(first + 1);
            let first = &mut self.runs[first];
            self.capacity -= first.levels.capacity() + second.levels.capacity();
            first.bound = second.bound;
            first.levels.extend(second.levels);
            self.capacity += first.levels.capacity();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::super::Side;
    use super::*;

    #[test]
    fn it_agrees_with_a_sorted_set_and_stays_dense() {
        let mut random = fastrand::Rng::with_seed(5);
        let mut ladder = Ladder::default();
        let mut prices = BTreeSet::new();
        for step in 0..60_000 {
            // By turns it grows at its end, at its front and anywhere, and then shrinks.
            let phase = step / 3000 % 5;
            let price: i32 = match phase {
                0 => prices.first().unwrap_or(&0) - 2,
                1 => prices.last().unwrap_or(&0) + 2,
                2 => random.i32(-6000..6000),
                _ => {
                    *prices.range(random.i32(-9000..9000)..).next().or(prices.first()).unwrap_or(&0)
                }
            };
            let level = Level::new(Side::Bid, price.into());
            let (place, found) = ladder.find(level.rank);
            assert_eq!(found.is_some(), prices.contains(&price));
            if prices.insert(price) {
                ladder.insert(place, level);
            } else {
                prices.remove(&price);
                ladder.remove(place);
            }
            if step % 500 == 0 {
                assert!(
                    ladder
                        .iter()
                        .map(|level| level.price() as i32)
                        .eq(prices.iter().rev().copied())
                );
                let capacity: usize = ladder.runs.iter().map(|run| run.levels.capacity()).sum();
                assert_eq!((ladder.len(), ladder.capacity), (prices.len(), capacity));
                assert!(ladder.runs.len() <= 2 + prices.len() / SPARSE);
            }
        }
    }
}
