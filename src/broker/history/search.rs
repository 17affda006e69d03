//! `$HISTORY`: one subject's messages, found from the last backwards.

use std::collections::VecDeque;
use std::sync::Arc;

use serde::Deserialize;

use super::market::{self, Market};
use super::span::Span;
use super::teller::Teller;
use super::timeline::{Next, Timeline};
use crate::broker::headers;
use crate::broker::memory::Charge;
use crate::broker::options::{Event, Images, Options};
use crate::broker::record::{Kind, Message, Record, Records};
use crate::broker::refusal::Refusal;
use crate::broker::shared::Shared;
use crate::cache::Decoded;
use crate::clock::Micros;
use crate::market::Encoding;
use crate::market::view::View;
use crate::moment::{self, Moment};
use crate::store::history::{Entry, Hole, Wanted};
use crate::subject;

/// Messages in one answer, which no acknowledgement paces.
const MAX_MESSAGES: usize = 32_768;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Question {
    pub last: Option<usize>,
    pub from: Option<Moment>,
    pub to: Option<Moment>,
    #[serde(rename = "where")]
    pub filter: Option<String>,
    pub format: Option<Encoding>,
}

/// One part of an answer.
pub enum Found<'a> {
    /// Its headers have its time.
    Message(Message<'a>),
    Event(serde_json::Value),
}

enum Item {
    /// The records of one change. `standing` is the mark that it found, and left.
    Change {
        time: Micros,
        records: Box<[u8]>,
        is_message: bool,
        standing: Option<&'static str>,
    },
    Gap(Hole),
}

impl Item {
    fn is_message(&self) -> bool {
        matches!(self, Self::Change { is_message: true, .. })
    }

    fn bytes(&self) -> usize {
        size_of::<Self>() + if let Self::Change { records, .. } = self { records.len() } else { 0 }
    }
}

/// Items in order, with their totals.
#[derive(Default)]
struct Items {
    all: VecDeque<Item>,
    messages: usize,
    bytes: usize,
}

impl Items {
    fn push(&mut self, item: Item) {
        self.messages += usize::from(item.is_message());
        self.bytes += item.bytes();
        self.all.push_back(item);
    }

    /// Once it has `count` messages, keeps just the last of them and what lies among and after them.
    fn keep_last(&mut self, count: usize) {
        while let Some(item) =
            self.all.pop_front_if(|first| self.messages >= count + usize::from(first.is_message()))
        {
            self.messages -= usize::from(item.is_message());
            self.bytes -= item.bytes();
        }
    }

    fn put_in_front(&mut self, earlier: Self) {
        self.messages += earlier.messages;
        self.bytes += earlier.bytes;
        for item in earlier.all.into_iter().rev() {
            // A gap that reaches across two stretches is met in both.
            if let Item::Gap(gap) = item {
                self.all.retain(|later| !matches!(later, Item::Gap(same) if same.from == gap.from));
            }
            self.all.push_front(item);
        }
    }
}

pub struct Search {
    shared: Arc<Shared>,
    subject: Box<[u8]>,
    filter: Option<View>,
    /// One more than may be answered, unless fewer were asked for.
    wanted: usize,
    /// Only later messages are looked for.
    floor: Micros,
    /// The stretch that is being read, and about how many blocks it has.
    stretch: Span,
    blocks: usize,
    timeline: Timeline,
    market: Market,
    teller: Teller,
    in_stretch: Items,
    later: Items,
    charge: Charge,
}

impl Search {
    pub fn new(shared: &Arc<Shared>, subject: &[u8], question: &Question) -> Result<Self, Refusal> {
        let filter = question.filter.as_deref().map(|text| View::new(None, None, Some(text)));
        let filter = filter.transpose().map_err(|error| Refusal::BadRequest(error.to_string()))?;
        let to = question.to.unwrap_or(Moment::At(Micros::MAX));
        let span = Span::of(shared, subject, question.from.unwrap_or(Moment::Earliest), Some(to))?;
        // A message at `from` itself is wanted, but none can be at the time when history begins.
        let earliest = span.snapshots()[0].kept_from().unwrap_or(0).min(span.from);
        let floor = span.from.saturating_sub(1).max(earliest);
        // It starts with an empty stretch at the end.
        let stretch = Span { from: span.to.unwrap_or(floor), ..span };
        let options = Options {
            images: Some(Images::ThenDeltas),
            format: question.format,
            ..Options::default()
        };
        Ok(Self {
            shared: shared.clone(),
            subject: subject.into(),
            filter,
            wanted: question.last.unwrap_or(usize::MAX).min(MAX_MESSAGES + 1),
            floor,
            blocks: 0,
            timeline: Timeline::of_changes(&stretch, &Wanted::one(subject)),
            market: Market::new(shared, &stretch),
            teller: Teller::new(&options),
            stretch,
            in_stretch: Items::default(),
            later: Items::default(),
            charge: Charge::new(&shared.memory),
        })
    }

    /// Reads a block at most. Returns whether the answer is complete.
    pub fn step(&mut self) -> Result<bool, Refusal> {
        let bytes = self.timeline.bytes() + self.in_stretch.bytes + self.later.bytes;
        market::hold(&mut self.charge, bytes, &self.shared)?;
        let lacking = self.wanted - self.later.messages;
        let Self { timeline, teller, market, filter, in_stretch, .. } = self;
        let next = timeline.read(|_, entry| {
            if let Some(item) = item_of(&entry, teller, market, filter.as_ref()) {
                in_stretch.push(item);
                in_stretch.keep_last(lacking);
            }
            true
        });
        match next {
            Next::More => {}
            Next::Hole(gap) | Next::Missed(gap) => self.in_stretch.push(Item::Gap(gap)),
            Next::End | Next::CaughtUp => return self.end_stretch(),
        }
        Ok(false)
    }

    fn end_stretch(&mut self) -> Result<bool, Refusal> {
        self.later.put_in_front(std::mem::take(&mut self.in_stretch));
        let end = self.stretch.from;
        if self.later.messages > MAX_MESSAGES {
            self.shared.monitor.limit("history_request_messages", || serde_json::json!({}));
            return Err(Refusal::TooManyMessages(MAX_MESSAGES));
        } else if self.later.messages == self.wanted || end <= self.floor {
            return Ok(true);
        }
        // A block has one message at least, so with no filter more than this would be too many.
        let most =
            if self.filter.is_some() { usize::MAX } else { self.wanted - self.later.messages };
        self.blocks = self.blocks.saturating_mul(4).clamp(1, most);
        self.stretch.from =
            self.stretch.snapshots()[0].earlier(&self.subject, end, self.blocks).max(self.floor);
        self.stretch.to = Some(end);
        self.timeline = Timeline::of_changes(&self.stretch, &Wanted::one(&self.subject));
        Ok(false)
    }

    /// The answer, oldest first, down to `end-of-history`.
    pub fn found(&self) -> impl Iterator<Item = Found<'_>> {
        let first_change =
            self.later.all.iter().position(|item| matches!(item, Item::Change { .. }));
        let items = self.later.all.iter().enumerate().flat_map(move |(index, item)| match item {
            Item::Gap(gap) => vec![Found::Event(serde_json::json!(Event::gap(*gap)))],
            Item::Change { time, records, standing, .. } => {
                // The event that began a mark may lie before the answer does.
                let standing = standing.filter(|_| Some(index) == first_change);
                let standing = standing.map(|reason| self.mark(reason.as_bytes(), *time));
                let told = Records(records).map(|Record { kind, message }| match kind {
                    Kind::Mark => self.mark(message.payload, *time),
                    _ => Found::Message(message),
                });
                standing.into_iter().chain(told).collect()
            }
        });
        let end = Event::EndOfHistory { messages: self.later.messages as u64 };
        items.chain([Found::Event(serde_json::json!(end))])
    }

    fn mark(&self, reason: &[u8], time: Micros) -> Found<'static> {
        let mut event = serde_json::json!(Event::mark(subject::text(&self.subject), reason));
        event["time"] = moment::text(time).into();
        Found::Event(event)
    }
}

/// What is told of an entry, without a message that the filter leaves out.
fn item_of(
    entry: &Entry<'_>,
    teller: &mut Teller,
    market: &Market,
    filter: Option<&View>,
) -> Option<Item> {
    teller.out.records.clear();
    teller.tell(market, 0, entry);
    let dictionary = market.caches.all[0].dictionary(entry.subject);
    let mut records = Vec::new();
    let mut is_message = false;
    for record in Records(&teller.out.records) {
        let Message { headers, payload, .. } = record.message;
        let is_admitted = filter.filter(|_| record.kind.is_message()).is_none_or(|filter| {
            let decoded = Decoded::read(payload, dictionary, &mut teller.buffers.packed);
            let fields = decoded.map(|decoded| decoded.fields).unwrap_or_default();
            let header = |name: &str| headers::get_by_identifier(headers, name);
            filter.admits_message(&fields, header, dictionary, &Default::default())
        });
        if is_admitted {
            is_message |= record.kind.is_message();
            record.put(&mut records);
        }
    }
    let standing =
        market::mark_of(entry).filter(|_| entry.marks.was_suspect()).map(|reason| reason.name());
    (!records.is_empty()).then(|| Item::Change {
        time: entry.time,
        records: records.into(),
        is_message,
        standing,
    })
}
