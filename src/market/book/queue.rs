//! The order of the entries at one price.
//!
//! Feeds name an entry by its id and a place by its position, so both must be quick to find. The
//! queue is cut into about √n runs of about √n places, and a change costs that much and not n.

use smallvec::SmallVec;

/// Where an entry is kept.
pub type Slot = u32;

/// Padding before an entry whose position lay beyond the end.
pub const BLANK: Slot = Slot::MAX;

const SHORTEST_RUN: usize = 64;

type Run = SmallVec<[Slot; 8]>;

#[derive(Debug, Default)]
pub struct Queue {
    runs: SmallVec<[Run; 1]>,
    /// By slot. One beyond its end is in the first run, so a short queue leaves this empty.
    run_of: Vec<u32>,
    len: usize,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn iter(&self) -> impl Iterator<Item = Slot> {
        self.runs.iter().flatten().copied()
    }

    /// Puts a new slot at position `at`, counted from 0. It fills a blank that is there, and blanks
    /// are made up to a position beyond the end.
    #[inline]
    pub fn place(&mut self, slot: Slot, at: usize) {
        if at == self.len {
            return self.push(slot);
        }
        match self.locate(at) {
            Some((run, offset)) if self.runs[run][offset] == BLANK => {
                self.runs[run][offset] = slot;
                self.note(slot, run);
            }
            Some((run, offset)) => self.insert(slot, run, offset),
            None => {
                (self.len..at).for_each(|_| self.push(BLANK));
                self.push(slot);
            }
        }
    }

    /// Moves a slot to position `at`, or to the end if that is nearer. It fills no blank.
    pub fn shift(&mut self, slot: Slot, at: usize) {
        self.remove(slot);
        match self.locate(at) {
            Some((run, offset)) => self.insert(slot, run, offset),
            None => self.push(slot),
        }
    }

    #[inline]
    pub fn remove(&mut self, slot: Slot) {
        let run = &mut self.runs[self.run_of.get(slot as usize).map_or(0, |&run| run as usize)];
        run.remove(run.iter().position(|&other| other == slot).expect("a slot is in its run"));
        self.len -= 1;
    }

    /// The run that holds position `at`, and the offset in it.
    fn locate(&self, mut at: usize) -> Option<(usize, usize)> {
        if at >= self.len {
            return None;
        }
        let holds = |run: &Run| at.checked_sub(run.len()).map(|rest| at = rest).is_none();
        Some((self.runs.iter().position(holds)?, at))
    }

    fn run_len(&self) -> usize {
        if self.len < SHORTEST_RUN * SHORTEST_RUN { SHORTEST_RUN } else { self.len.isqrt() }
    }

    fn insert(&mut self, slot: Slot, run: usize, offset: usize) {
        self.runs[run].insert(offset, slot);
        self.note(slot, run);
        self.len += 1;
        if self.runs[run].len() > 4 * self.run_len() {
            self.even_out();
        }
    }

    #[inline]
    fn push(&mut self, slot: Slot) {
        if self.runs.last().is_none_or(|last| last.len() >= self.run_len()) {
            // Removals leave runs short or empty.
            if self.runs.len() > 4 * (self.len / self.run_len() + 1) {
                self.even_out();
            }
            self.runs.push(Run::new());
        }
        let last = self.runs.len() - 1;
        self.runs[last].push(slot);
        self.note(slot, last);
        self.len += 1;
    }

    fn note(&mut self, slot: Slot, run: usize) {
        let at = slot as usize;
        if slot != BLANK && (run > 0 || at < self.run_of.len()) {
            self.run_of.resize(self.run_of.len().max(at + 1), 0);
            self.run_of[at] = run as u32;
        }
    }

    fn even_out(&mut self) {
        let (slots, run_len): (Vec<_>, _) = (self.iter().collect(), self.run_len());
        self.runs = slots.chunks(run_len).map(Run::from_slice).collect();
        for (run, slots) in slots.chunks(run_len).enumerate() {
            slots.iter().for_each(|&slot| self.note(slot, run));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_plain_list() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut queue, mut plain, mut free) = (Queue::default(), Vec::new(), Vec::new());
        for step in 0..20_000 {
            // By turns the queue grows at its front, anywhere, and at its end, and then shrinks.
            let phase = step / 1000 % 4;
            let at = match phase {
                0 => 0,
                1 => random.usize(..plain.len() + 3),
                _ => plain.len() + random.usize(..12) / 10,
            };
            let chosen = random.choice(0..plain.len()).filter(|&from| plain[from] != BLANK);
            match (chosen, random.u8(..10)) {
                (Some(from), action) if action == 0 || phase == 3 => {
                    queue.remove(plain[from]);
                    free.push(plain.remove(from));
                }
                (Some(from), 1..4) => {
                    let slot = plain.remove(from);
                    queue.shift(slot, at);
                    plain.insert(at.min(plain.len()), slot);
                }
                _ => {
                    let slot = free.pop().unwrap_or(step);
                    queue.place(slot, at);
                    plain.resize(plain.len().max(at + 1), BLANK);
                    match plain[at] {
                        BLANK => plain[at] = slot,
                        _ => plain.insert(at, slot),
                    }
                }
            }
            assert_eq!(queue.len(), plain.len());
            assert!(step % 50 != 0 || queue.iter().eq(plain.iter().copied()), "step {step}");
        }
    }

    #[test]
    fn runs_stay_short_and_few() {
        let mut queue = Queue::default();
        (0..40_000).for_each(|slot| queue.place(slot, 0));
        assert!(queue.runs.iter().all(|run| run.len() <= 800));
        for slot in (0..40_000).rev().cycle().take(200_000) {
            queue.shift(slot, usize::MAX);
        }
        assert!(queue.runs.len() <= 810);
        assert!(queue.iter().eq((0..40_000).rev()));
    }
}
