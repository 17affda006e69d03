//! Writing to the stream of messages so that an id counts once.
//!
//! JetStream could refuse a repeat itself, but must never be given cause to refuse anything: after
//! that, a replica of nats-server 2.9 that restarts can come to number the messages differently from
//! the others, and lose some. So a repeat that is not known beforehand is stored, passed over by every
//! reader, and deleted. Nodes tell each other what they store, and read what they have not been told.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, oneshot};
use tokio::time::sleep;

use super::jetstream::{Extent, Failure, Start, Stream};
use super::kept::Kept;
use super::repeats::{Repeats, Tag};
use crate::broker::headers;
use crate::broker::order::OriginId;
use crate::bus::nats::Side;
use crate::clock::{self, Millis};
use crate::store::journal::{IdLimits, MessageId};

const TAG_HEADER: &str = "Tickwell-Id";
/// How long other nodes have to tell of their messages before the stream is read.
const GRACE: Duration = Duration::from_millis(20);
const TIDY_INTERVAL: Duration = Duration::from_secs(1);
const TELLING_INTERVAL: Duration = Duration::from_millis(1);
const TOLD_AT_ONCE: usize = 256;
/// A node that starts reads this much further back than ids are kept, for repeats that nobody deleted.
const MARGIN: Millis = 30_000;

/// What became of a message that was written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Stored { seq: u64 },
    Repeat,
}

type Waiter = Box<dyn FnOnce(Result<Verdict, Failure>) + Send>;

/// One node's word to the others.
#[derive(Serialize, Deserialize)]
struct Told {
    origin: OriginId,
    stream: u64,
    stored: Vec<(u64, Option<Tag>)>,
}

struct State {
    /// The id of the stream whose ids have been read.
    stream: Option<u64>,
    repeats: Repeats,
    waiters: BTreeMap<u64, Vec<Waiter>>,
    untold: Vec<(u64, Option<Tag>)>,
}

pub struct Sifter {
    state: Mutex<State>,
    has_work: Notify,
    has_untold: Notify,
    limits: IdLimits,
}

impl Sifter {
    pub fn new(limits: IdLimits) -> Arc<Self> {
        let (waiters, untold) = Default::default();
        let state = State { stream: None, repeats: Repeats::new(limits), waiters, untold };
        Arc::new(Self {
            state: Mutex::new(state),
            has_work: Notify::new(),
            has_untold: Notify::new(),
            limits,
        })
    }

    /// Changes the state, and then answers those who have their verdicts.
    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        let mut answers = Vec::new();
        let known_to = state.repeats.known_to();
        while let Some(first) = state.waiters.first_entry().filter(|it| *it.key() <= known_to) {
            let (seq, waiters) = first.remove_entry();
            let is_repeat = state.repeats.is_repeat(seq);
            answers
                .push((waiters, if is_repeat { Verdict::Repeat } else { Verdict::Stored { seq } }));
        }
        if state.repeats.last_ahead().is_some() || !state.waiters.is_empty() {
            self.has_work.notify_one();
        }
        drop(state);
        for (waiters, verdict) in answers {
            waiters.into_iter().for_each(|waiter| waiter(Ok(verdict)));
        }
    }

    pub fn has_room_for(&self, id: MessageId) -> bool {
        self.state.lock().repeats.ids.has_room_for(id, clock::now())
    }

    /// Stores a message unless its id is known, and passes the result to `then`.
    pub fn write_then(
        self: &Arc<Self>,
        stream: &Stream,
        (subject, id): (&[u8], Option<MessageId>),
        payload: &[u8],
        then: impl FnOnce(Result<Verdict, Failure>) + Send + 'static,
    ) {
        let tag = id.map(|id| Tag { id, time_ms: clock::now() });
        if tag.is_some_and(|tag| self.state.lock().repeats.ids.contains(tag.id, tag.time_ms)) {
            return then(Ok(Verdict::Repeat));
        }
        let text = tag.map(String::from);
        let header = text.as_deref().map(|text| (TAG_HEADER, text));
        let sifter = self.clone();
        stream.write_then(subject, header.as_slice(), payload, move |written| {
            let seq = match written {
                Ok(seq) => seq,
                Err(failure) => return then(Err(failure)),
            };
            let mut then = Some(Box::new(then) as Waiter);
            sifter.change(|state| {
                state.repeats.hear(seq, tag, clock::now());
                state.untold.push((seq, tag));
                if let Some(waiter) = then.take_if(|_| tag.is_some()) {
                    state.waiters.entry(seq).or_default().push(waiter);
                }
            });
            sifter.has_untold.notify_one();
            if let Some(then) = then {
                then(Ok(Verdict::Stored { seq }));
            }
        });
    }

    /// Waits for the verdicts on messages that have been read, and makes each repeat nobody's.
    pub async fn sift(&self, read: &mut [Kept]) -> Result<(), Failure> {
        let Some(last) = read.iter().rfind(|kept| kept.has_id) else { return Ok(()) };
        let (done, verdict) = oneshot::channel();
        let waiter = Box::new(move |verdict| _ = done.send(verdict));
        self.change(|state| state.waiters.entry(last.seq).or_default().push(waiter));
        verdict.await.unwrap_or(Err(Failure::Silence))?;
        let state = self.state.lock();
        read.iter_mut().filter(|kept| state.repeats.is_repeat(kept.seq)).for_each(Kept::disown);
        Ok(())
    }

    /// Tells the other nodes, on `subject`, what this one stores.
    async fn keep_telling(&self, side: &Side, subject: &str, origin: OriginId) {
        loop {
            self.has_untold.notified().await;
            let (stream, untold) = {
                let mut state = self.state.lock();
                (state.stream.unwrap_or(0), std::mem::take(&mut state.untold))
            };
            for some in untold.chunks(TOLD_AT_ONCE) {
                let told = Told { origin, stream, stored: some.to_vec() };
                side.publish(subject, &serde_json::to_vec(&told).expect("it is plain data"));
            }
            sleep(TELLING_INTERVAL).await;
        }
    }

    fn hear(&self, payload: &[u8], own: OriginId) {
        let Ok(Told { origin, stream, stored }) = serde_json::from_slice(payload) else { return };
        let now = clock::now();
        self.change(|state| {
            if origin != own && state.stream == Some(stream) {
                stored.into_iter().for_each(|(seq, tag)| state.repeats.hear(seq, tag, now));
            }
        });
    }

    /// Reads the recent ids of a stream that is new to this node.
    pub async fn load(self: &Arc<Self>, stream: &Stream, extent: Extent) -> Result<(), Failure> {
        if self.state.lock().stream == Some(extent.id) {
            return Ok(());
        }
        self.change(|state| (state.stream, state.repeats) = (None, Repeats::new(self.limits)));
        let start = Start::Time(extent.last_time_ms.saturating_sub(self.limits.window_ms + MARGIN));
        self.read(stream, start, extent.last_seq).await?;
        self.change(|state| {
            // With no recent message left, the older ones need no verdict.
            if state.repeats.known_to() == 0 {
                state.repeats.read_next(extent.last_seq, None, clock::now());
            }
            state.stream = Some(extent.id);
        });
        Ok(())
    }

    /// Reads ids until `last_seq` has its verdict or the stream ends.
    async fn read(
        self: &Arc<Self>,
        stream: &Stream,
        start: Start,
        last_seq: u64,
    ) -> Result<(), Failure> {
        let sifter = self.clone();
        let take = move |seq, block: &[u8]| {
            let tag = headers::get(block, TAG_HEADER).and_then(Tag::read);
            let mut wants_more = false;
            sifter.change(|state| {
                state.repeats.read_next(seq, tag, clock::now());
                wants_more = state.repeats.known_to() < last_seq;
            });
            wants_more
        };
        stream.read_headers(start, take).await
    }

    /// Talks with the other nodes on `subject`, fills the gaps in what they tell, and deletes repeats.
    pub async fn run(
        self: &Arc<Self>,
        stream: &Stream,
        side: &Arc<Side>,
        subject: String,
        origin: OriginId,
    ) {
        let sifter = self.clone();
        let _hearing = side
            .subscribe(subject.clone(), None, move |message| sifter.hear(message.payload, origin));
        let filling = async {
            loop {
                self.has_work.notified().await;
                self.fill_gaps(stream).await;
            }
        };
        let deleting = async {
            loop {
                sleep(TIDY_INTERVAL).await;
                self.delete_repeats(stream).await;
            }
        };
        tokio::join!(self.keep_telling(side, &subject, origin), filling, deleting);
    }

    async fn fill_gaps(self: &Arc<Self>, stream: &Stream) {
        let wanted = {
            let state = self.state.lock();
            state.repeats.last_ahead().max(state.waiters.keys().next_back().copied())
        };
        let Some(wanted) = wanted else { return };
        sleep(GRACE).await;
        let (known_to, is_loaded) = {
            let state = self.state.lock();
            (state.repeats.known_to(), state.stream.is_some())
        };
        if known_to >= wanted {
            return;
        }
        let read = match is_loaded {
            true => self.read(stream, Start::Seq(known_to + 1), wanted).await,
            false => Err(Failure::Silence),
        };
        // Whoever is left tries again: a publisher under its id, a reader by itself.
        let mut state = self.state.lock();
        state.repeats.forget_ahead(wanted);
        let later = state.waiters.split_off(&(wanted + 1));
        let left = std::mem::replace(&mut state.waiters, later);
        drop(state);
        let failure = read.err().unwrap_or(Failure::Silence);
        left.into_values().flatten().for_each(|waiter| waiter(Err(failure.clone())));
    }

    async fn delete_repeats(&self, stream: &Stream) {
        let (id, undeleted) = {
            let mut state = self.state.lock();
            state.repeats.tidy(clock::now());
            (state.stream, Vec::from_iter(state.repeats.undeleted()))
        };
        // The numbers mean other messages in a stream that was made anew.
        if undeleted.is_empty() || stream.check().await.ok().map(|extent| extent.id) != id {
            return;
        }
        for seq in undeleted {
            // Another node may have been first.
            if stream.delete(seq).await.is_err() && !matches!(stream.at(seq).await, Ok(None)) {
                return;
            }
            self.state.lock().repeats.note_deleted(seq, clock::now());
        }
    }
}
