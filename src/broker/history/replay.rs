//! A subscription with `from`: the images as they were, every change since, and then the live ones.
//!
//! It reads history for as long as its subscriber is behind. Once little is left, it takes that
//! with the routes locked for writing and routes the session, so no change can fall between.

use std::sync::Arc;

use tokio::sync::Notify;

use super::market::{self, Market};
use super::readers::Readers;
use super::span::Span;
use super::teller::Teller;
use super::timeline::{Next, Timeline};
use crate::broker::memory::Charge;
use crate::broker::options::{Event, Images};
use crate::broker::outbox::{Room, Session};
use crate::broker::refusal::Refusal;
use crate::broker::router::{Routes, Routing, Subscription};
use crate::broker::shared::Shared;
use crate::cache::Position;
use crate::store::history::{Hole, Wanted};
use crate::subject;

/// Bytes that are given to the session at once.
const CHUNK_BYTES: usize = 128 << 10;
/// Bytes of history that are read while publishers wait.
const LAST_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    More,
    WaitsForRoom,
    Done,
}

#[derive(Clone, Copy)]
enum Stage {
    FindingImages,
    SendingImages { next: Position, sent: u64 },
    SendingChanges,
}

pub struct Replay {
    shared: Arc<Shared>,
    session: Session,
    subscription: Arc<Subscription>,
    has_room: Arc<Notify>,
    wanted: Wanted,
    /// After a hole, it begins there.
    span: Span,
    stage: Stage,
    timeline: Timeline,
    market: Market,
    teller: Teller,
    charge: Charge,
}

impl Replay {
    pub fn new(span: Span, session: Session, subscription: Arc<Subscription>) -> Self {
        let subscriber = subscription.outbox.subscriber.clone();
        let shared = subscriber.shared.clone();
        let pattern = subscription.pattern.clone();
        let wanted = match subject::is_literal(&pattern) {
            true => Wanted::one(&pattern),
            false => Wanted::Those(Arc::new(move |it| {
                subject::covers(&pattern, it) && subscriber.may_hear(it)
            })),
        };
        Self {
            has_room: session.begin_replay(),
            stage: Stage::FindingImages,
            timeline: Timeline::of_images(&span, &wanted),
            market: Market::new(&shared, &span),
            teller: Teller::new(session.options()),
            charge: Charge::new(&shared.memory),
            shared,
            session,
            subscription,
            wanted,
            span,
        }
    }

    pub async fn run(mut self, routing: &Arc<Routing>, readers: &Readers) {
        loop {
            let routing = routing.clone();
            let step = move |replay: &mut Self| {
                Some(replay.step(&routing)).filter(|&it| it != Progress::More)
            };
            let progress;
            (self, progress) = readers.run(self, step).await;
            if progress == Progress::Done {
                return;
            }
            let outbox = &self.subscription.outbox;
            while self.session.room() == Room::Taken && !outbox.is_gone() {
                self.has_room.notified().await;
            }
        }
    }

    /// Reads a block, or queues a chunk. No lock may be held.
    pub fn step(&mut self, routing: &Routing) -> Progress {
        let bytes = self.timeline.bytes()
            + self.market.bytes()
            + self.teller.out.records.capacity()
            + self.teller.lens.as_ref().map_or(0, |lens| lens.bytes());
        let room = match self.session.room() {
            Room::Closed => return Progress::Done,
            Room::Taken => return Progress::WaitsForRoom,
            Room::Overrun => Err(Refusal::Limit("max_persistent_store_size")),
            Room::Free => market::hold(&mut self.charge, bytes, &self.shared),
        };
        if let Err(refusal) = room {
            self.session.close(Event::refused(refusal.code(), refusal));
            return Progress::Done;
        }
        match self.stage {
            Stage::FindingImages => match self
                .market
                .build(&mut self.timeline, &mut self.teller.buffers)
            {
                Ok(false) => Progress::More,
                Ok(true) => self.enter(Stage::SendingImages { next: Position::default(), sent: 0 }),
                Err(hole) => self.begin_after(hole, routing),
            },
            Stage::SendingImages { next, sent } => self.send_images(next, sent),
            Stage::SendingChanges => match self.send_changes() {
                Next::More | Next::Missed(_) => Progress::More,
                Next::Hole(hole) => self.begin_after(hole, routing),
                Next::End => self.end(),
                Next::CaughtUp => self.try_to_go_live(routing),
            },
        }
    }

    fn enter(&mut self, stage: Stage) -> Progress {
        self.stage = stage;
        Progress::More
    }

    /// Queues what has been told, and then an event if there is one.
    fn flush(&mut self, then: Option<Event<'static>>) {
        let records = &mut self.teller.out.records;
        if !records.is_empty() || then.is_some() {
            self.session.put_past(records, then);
        }
        records.clear();
        records.shrink_to(2 * CHUNK_BYTES);
    }

    fn send_images(&mut self, from: Position, mut sent: u64) -> Progress {
        let next = self.market.caches.walk(from, |cache, image| {
            sent += u64::from(self.teller.tell_image(cache, image, self.span.from));
            self.teller.out.records.len() < CHUNK_BYTES
        });
        self.flush(next.is_none().then_some(Event::EndOfImages { images: sent }));
        if let Some(next) = next {
            return self.enter(Stage::SendingImages { next, sent });
        } else if self.session.options().images == Some(Images::Only) {
            return Progress::Done;
        } else if !self.teller.needs_images() {
            self.market = Market::new(&self.shared, &self.span);
        }
        self.timeline = Timeline::of_changes(&self.span, &self.wanted);
        self.enter(Stage::SendingChanges)
    }

    fn send_changes(&mut self) -> Next {
        let Self { timeline, teller, market, .. } = self;
        let next = timeline.read(|number, entry| {
            teller.tell(market, number, &entry);
            teller.out.records.len() < CHUNK_BYTES
        });
        self.flush(if let Next::Missed(span) = next { Some(Event::gap(span)) } else { None });
        next
    }

    fn end(&mut self) -> Progress {
        self.flush(Some(Event::EndOfHistory { messages: self.teller.out.messages }));
        Progress::Done
    }

    /// Tells of a hole, and starts again where all images are known: in history, or else in the cache.
    fn begin_after(&mut self, hole: Hole, routing: &Routing) -> Progress {
        let snapshots = self.span.snapshots();
        let after = hole.to.max(self.span.from + 1);
        let now = snapshots.iter().map(|snapshot| snapshot.now()).min().unwrap_or(after);
        let holed = snapshots.iter().filter_map(|snapshot| snapshot.next_whole(after));
        let whole = holed.min().filter(|&whole| whole <= now);
        self.flush(Some(Event::gap(Hole { to: whole.unwrap_or(now.max(hole.to)), ..hole })));
        let options = self.session.options();
        let Some(whole) = whole.filter(|&whole| self.span.to.is_none_or(|to| whole <= to)) else {
            if self.span.to.is_some() {
                return self.end();
            }
            return self.begin_live(routing);
        };
        if options.images == Some(Images::Only) {
            return self.begin_live(routing);
        }
        let messages = self.teller.out.messages;
        self.teller = Teller::new(options);
        self.teller.out.messages = messages;
        self.span.from = whole;
        self.market = Market::new(&self.shared, &self.span);
        self.timeline = Timeline::of_images(&self.span, &self.wanted);
        let pattern = subject::text(&self.subscription.pattern).into_owned().into();
        self.flush(Some(Event::Start { pattern, created: false }));
        self.enter(Stage::FindingImages)
    }

    /// History cannot bring the picture up to date, so the subscriber joins as any other does.
    fn begin_live(&mut self, routing: &Routing) -> Progress {
        if self.session.options().images == Some(Images::Only) {
            self.session
                .close(Event::refused("no-history", "the images of that time depend on a gap"));
            return Progress::Done;
        }
        let mut routes = routing.routes.write();
        if !self.session.is_closed() {
            routes.add_for(&self.subscription, &self.session);
            self.session.end_replay(true);
        }
        Progress::Done
    }

    fn try_to_go_live(&mut self, routing: &Routing) -> Progress {
        let is_near = |timeline: &mut Timeline| {
            timeline.refresh();
            timeline.bytes_left_in_memory().is_some_and(|left| left <= LAST_BYTES)
        };
        if !is_near(&mut self.timeline) {
            return Progress::More;
        }
        let mut routes = routing.routes.write();
        if !is_near(&mut self.timeline) {
            return Progress::More;
        }
        loop {
            match self.send_changes() {
                Next::More | Next::Missed(_) => {}
                Next::CaughtUp | Next::End => return self.go_live(&mut routes),
                Next::Hole(hole) => {
                    drop(routes);
                    return self.begin_after(hole, routing);
                }
            }
        }
    }

    /// The subscriber has been sent every change, and the routes' lock keeps any other from coming.
    fn go_live(&mut self, routes: &mut Routes) -> Progress {
        if self.session.is_closed() {
            return Progress::Done;
        }
        let lens = self.teller.lens.take();
        if let Some(lens) = &lens {
            lens.renumber(|past| Some(self.live_position(Position(past))?.0));
        }
        routes.add_with_lens(&self.subscription, &self.session, lens);
        self.session.end_replay(self.session.room() == Room::Overrun);
        Progress::Done
    }

    fn live_position(&self, past: Position) -> Option<Position> {
        let step = self.market.caches.step(past)?;
        let (number, _) = self.span.histories[step.cache_number];
        let (locked, slot) =
            self.shared.caches.all[number].lock(step.locked.image(step.slots.start)?.subject());
        Some(Position::of(number, &locked, slot?))
    }
}
