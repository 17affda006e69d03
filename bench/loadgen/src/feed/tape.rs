//! A feed that is made before the run and then played in a loop, so that it costs the run only a
//! copy. Each subject starts with an initial image, which lets its numbering start again.

use super::{Feed, Message};

struct Entry {
    /// Where the payload lies in the tape's bytes.
    start: usize,
    length: u32,
    subject: u32,
    /// How many messages later the subject comes again, in this pass or the next.
    gap: u32,
}

#[derive(Default)]
pub struct Tape {
    subjects: Vec<String>,
    bytes: Vec<u8>,
    entries: Vec<Entry>,
    /// By subject, its first entry.
    firsts: Vec<usize>,
}

impl Tape {
    /// Adds a subject with its first message, and returns its index.
    pub fn add_subject(&mut self, name: String, payload: &[u8]) -> usize {
        let subject = self.subjects.len();
        self.subjects.push(name);
        self.firsts.push(self.entries.len());
        self.add(subject, payload);
        subject
    }

    pub fn add(&mut self, subject: usize, payload: &[u8]) {
        let length = payload.len() as u32;
        let entry = Entry { start: self.bytes.len(), length, subject: subject as u32, gap: 0 };
        self.entries.push(entry);
        self.bytes.extend_from_slice(payload);
    }

    /// Joins the end to the start.
    pub fn into_loop(mut self) -> Loop {
        let length = self.entries.len();
        let mut next: Vec<usize> = self.firsts.iter().map(|first| first + length).collect();
        for (place, entry) in self.entries.iter_mut().enumerate().rev() {
            entry.gap = (next[entry.subject as usize] - place) as u32;
            next[entry.subject as usize] = place;
        }
        Loop(self)
    }
}

pub struct Loop(Tape);

impl Loop {
    fn entry(&self, number: u64) -> &Entry {
        &self.0.entries[(number % self.0.entries.len() as u64) as usize]
    }

    /// One pass, parsed.
    #[cfg(test)]
    pub fn parsed(&self) -> Vec<(usize, serde_json::Value)> {
        let parse = |number| {
            let mut scratch = Vec::new();
            let message = self.message(number, &mut scratch);
            (message.subject, serde_json::from_slice(message.payload).unwrap())
        };
        (0..self.0.entries.len() as u64).map(parse).collect()
    }
}

impl Feed for Loop {
    fn subjects(&self) -> &[String] {
        &self.0.subjects
    }

    fn message<'a>(&'a self, number: u64, _: &'a mut Vec<u8>) -> Message<'a> {
        let entry = self.entry(number);
        let payload = &self.0.bytes[entry.start..][..entry.length as usize];
        Message { subject: entry.subject as usize, payload }
    }

    fn first_on(&self, subject: usize) -> u64 {
        self.0.firsts[subject] as u64
    }

    fn next_on_subject(&self, number: u64) -> u64 {
        number + u64::from(self.entry(number).gap)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subject_is_followed_into_the_next_pass() {
        let mut tape = Tape::default();
        let busy = tape.add_subject("busy".into(), b"0");
        let quiet = tape.add_subject("quiet".into(), b"1");
        tape.add(busy, b"2");
        let feed = tape.into_loop();
        let numbers = |subject| {
            let first = Some(feed.first_on(subject));
            Vec::from_iter(std::iter::successors(first, |&n| Some(feed.next_on_subject(n))).take(4))
        };
        assert_eq!(numbers(busy), [0, 2, 3, 5]);
        assert_eq!(numbers(quiet), [1, 4, 7, 10]);
        assert_eq!(feed.message(5, &mut Vec::new()).payload, b"2");
    }
}
