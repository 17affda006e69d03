//! What a conflating session holds back: at most one pending message for each subject.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;

use crate::cache::Decoded;
use crate::clock::Millis;
use crate::market::Encoding;
use crate::market::dictionary::Dictionary;
use crate::market::field::Fields;
use crate::market::header::Stamp;
use crate::market::merge::merge_owned;

/// Subjects held back by one session. Messages on further ones are queued as they are.
const MAX_SUBJECTS: usize = 4_000_000;
/// Bytes in one merged delta, which grows only if the field names keep changing.
const MAX_DELTA_LEN: usize = 1 << 20;

pub enum Pending {
    Delta(Box<Delta>),
    /// The subject's image, as it is when its turn comes.
    Image,
}

/// Several updates merged into one.
pub struct Delta {
    fields: Vec<u8>,
    pub headers: Vec<u8>,
    stamp: Stamp,
    /// How far they moved the sequence on.
    count: u32,
    encoding: Encoding,
    dictionary: Arc<Dictionary>,
}

/// An update to merge into a [`Delta`].
pub struct Update<'a> {
    pub decoded: &'a Decoded<'a>,
    pub headers: &'a [u8],
    pub dictionary: &'a Arc<Dictionary>,
    pub repeats: bool,
    pub merge_submessages: bool,
}

impl Delta {
    pub fn new(first: &Update<'_>) -> Self {
        let mut delta = Self {
            fields: first.decoded.fields.as_bytes().to_vec(),
            headers: Vec::new(),
            stamp: Stamp::default(),
            count: 0,
            encoding: first.decoded.encoding,
            dictionary: first.dictionary.clone(),
        };
        delta.note(first);
        delta
    }

    pub fn merge(&mut self, update: &Update<'_>) {
        merge_owned(&mut self.fields, update.decoded.fields.clone(), update.merge_submessages);
        self.note(update);
    }

    fn note(&mut self, update: &Update<'_>) {
        let header = &update.decoded.header;
        update.headers.clone_into(&mut self.headers);
        self.stamp.msg_type = header.msg_type;
        if !update.repeats {
            self.count = self.count.saturating_add(header.count);
        }
        if !update.repeats || header.seq.is_some_and(|seq| seq != 0) {
            self.stamp.seq = header.seq.or(self.stamp.seq);
        }
    }

    pub fn is_full(&self) -> bool {
        self.fields.len() > MAX_DELTA_LEN
    }

    pub fn to_payload(&self, format: Option<Encoding>) -> Vec<u8> {
        let (mut packed, mut payload) = (Vec::new(), Vec::new());
        let count = Some(self.count).filter(|&count| count > 1);
        Stamp { count, ..self.stamp }.apply(Fields::new(&self.fields), &mut packed);
        format.unwrap_or(self.encoding).encode(
            Fields::new(&packed),
            &self.dictionary,
            &mut payload,
        );
        payload
    }
}

pub struct Conflater {
    interval: u64,
    /// A subject with nothing pending was sent less than an interval ago.
    subjects: HashMap<Arc<[u8]>, Option<Pending>>,
    /// Each of `subjects` once, in the order of the time at which it may next be sent.
    turns: VecDeque<(Millis, Arc<[u8]>)>,
}

impl Conflater {
    pub fn new(interval: u64) -> Self {
        Self { interval, subjects: HashMap::default(), turns: VecDeque::new() }
    }

    /// Where to hold back a message on `subject`, or `None` if it is to be sent now.
    pub fn slot(
        &mut self,
        subject: &[u8],
        behind: bool,
        now: Millis,
    ) -> Option<&mut Option<Pending>> {
        let paced = self.interval > 0;
        if !self.subjects.contains_key(subject) {
            if (behind || paced) && self.subjects.len() < MAX_SUBJECTS {
                let subject: Arc<[u8]> = subject.into();
                self.turns.push_back((now + self.interval, subject.clone()));
                self.subjects.insert(subject, None);
            }
            if !behind {
                return None;
            }
        }
        self.subjects.get_mut(subject).filter(|pending| behind || paced || pending.is_some())
    }

    pub fn pending(&mut self, subject: &[u8]) -> Option<&mut Option<Pending>> {
        self.subjects.get_mut(subject)
    }

    pub fn clear(&mut self) {
        *self = Self::new(self.interval);
    }

    pub fn next_turn(&self) -> Option<Millis> {
        self.turns.front().map(|&(due, _)| due)
    }

    /// The next pending message whose turn has come.
    pub fn take_due(&mut self, now: Millis) -> Option<(Arc<[u8]>, Pending)> {
        loop {
            let (_, subject) = self.turns.pop_front_if(|(due, _)| *due <= now)?;
            let pending = self.subjects.get_mut(&subject).and_then(Option::take);
            if pending.is_some() && self.interval > 0 {
                self.turns.push_back((now + self.interval, subject.clone()));
            } else {
                self.subjects.remove(&subject);
            }
            if let Some(pending) = pending {
                return Some((subject, pending));
            }
        }
    }
}
