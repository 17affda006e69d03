//! A receiving link of an ordinary or a JMS client: its session's deliveries, and their outcomes.

use std::collections::BTreeSet;

use super::outlet::Outlet;
use super::protocol::{Condition, Fault, Outcome, SettleMode, Settlement};
use super::source::Source;
use super::unsettled::Unsettled;
use super::{jms, ordinary};
use crate::broker::options::{DEFAULT_DELIVERIES, Event, Images};
use crate::broker::{
    self, Ack, Charge, Client, DeadReason, Delivery, DeliveryKind, Message, Position, Selector,
    Session, Tag, Transaction,
};
use crate::clock::{self, Millis};
use crate::subject;

/// What is kept for a link whose client need not settle anything.
const COURTESY_BYTES: usize = 1 << 20;
/// One link's copies of unsettled messages may take this fraction of `max_buffer_memory`.
const MEMORY_SHARES: u64 = 16;
/// Messages that a selector may turn down in one pull, which holds the connection's outbox.
const MOST_PASSED_OVER: usize = 256;
/// The receipt of a message that `dups_ok` acknowledges with a later one.
const IN_BATCH: u64 = u64::MAX;

pub struct Consumer {
    session: Session,
    pattern: Box<str>,
    selector: Option<Selector>,
    is_jms: bool,
    wants_events: bool,
    settle_mode: SettleMode,
    /// `None` where the journal has the messages, or the client takes them settled.
    unsettled: Option<Unsettled>,
    most_unsettled_bytes: usize,
    is_stored: bool,
    /// The client's last outcome was a failure or part of a transaction. Either way it has told of
    /// all that its program saw.
    has_accounted: bool,
    /// The link's attach is answered once its durable or queue is on disk.
    is_starting: bool,
    /// How far the journal had come when the client asked for a drain.
    drain_mark: Option<Position>,
    /// Subjects of a picture that were sent again out of turn.
    disordered: BTreeSet<Box<[u8]>>,
}

/// Where a link stands after it has been filled.
pub enum Progress {
    /// It could send more, given room.
    More,
    /// It has sent all that it can.
    Dry,
    /// More is on its way from the disk, and the session will be woken for it.
    Loading,
    /// It holds too much unsettled, or memory is short.
    Full,
    Ended(Fault),
}

/// What a pull leaves to be done once the outbox is unlocked.
#[derive(Default)]
struct Pulled {
    /// The numbers of deliveries that no outcome will come for.
    to_acknowledge: Vec<u64>,
    passed_over: usize,
    last_word: Option<Fault>,
}

impl Consumer {
    pub fn open(tag: Tag, source: Source, client: &mut Client) -> Result<Self, Fault> {
        let is_stored = source.is_stored();
        let wants_events = source.wants_events();
        let Source { label, pattern, options, selector, is_jms, settle_mode, .. } = source;
        let session = match options {
            Some(options) if is_stored => client.subscribing(clock::now(), |edit| {
                let prefix = label.strip_suffix(&pattern).unwrap_or_default().into();
                edit.open_with(tag, prefix, options, pattern.as_bytes())
            }),
            _ => client.open_address(tag, label.as_bytes()),
        };
        let memory = client.connection().shared.memory.clone();
        let keeps_copies = !is_stored && settle_mode != SettleMode::Settled;
        Ok(Self {
            session: session.map_err(|refusal| super::faults::for_link(refusal, is_jms))?,
            pattern: pattern.into(),
            selector,
            is_jms,
            wants_events,
            settle_mode,
            unsettled: keeps_copies.then(|| Unsettled::new(Charge::new(&memory))),
            most_unsettled_bytes: (memory.limit / MEMORY_SHARES) as usize,
            is_stored,
            has_accounted: false,
            is_starting: is_stored && !wants_events,
            drain_mark: None,
            disordered: BTreeSet::new(),
        })
    }

    pub fn is_starting(&self) -> bool {
        self.is_starting
    }

    pub fn hears(&self, subject: &[u8]) -> bool {
        subject::covers(self.pattern.as_bytes(), subject)
    }

    /// Whether the client is bound to settle, so that the link may wait for it to.
    fn must_settle(&self) -> bool {
        self.is_jms || self.session.options().ack.is_some()
    }

    fn is_full(&self) -> bool {
        let is_full = |unsettled: &Unsettled| {
            unsettled.bytes() > self.most_unsettled_bytes || !unsettled.may_grow()
        };
        self.must_settle() && self.unsettled.as_ref().is_some_and(is_full)
    }

    pub fn fill(&mut self, outlet: &mut Outlet<'_>, now: Millis) -> Progress {
        let is_draining = outlet.engine.is_draining(outlet.link);
        if !is_draining {
            self.drain_mark = None;
        } else if self.is_stored && self.drain_mark.is_none() {
            self.drain_mark = self.session.mark();
        }
        if self.is_stored {
            self.session.set_credit(outlet.engine.credit(outlet.link) as usize);
        }
        self.send_returned(outlet);
        if !self.is_starting && !outlet.has_room() {
            return Progress::More;
        }
        if self.is_full() {
            return Progress::Full;
        }
        let mut pulled = Pulled::default();
        let session = self.session.clone();
        let has_more = session.pull(now, |delivery| {
            self.take(delivery, outlet, &mut pulled);
            outlet.has_room() && !self.is_full() && pulled.passed_over < MOST_PASSED_OVER
        });
        pulled
            .to_acknowledge
            .into_iter()
            .for_each(|number| session.settle(number, broker::Outcome::Done, now));
        self.limit_courtesy(outlet);
        if let Some(fault) = pulled.last_word {
            Progress::Ended(fault)
        } else if has_more {
            Progress::More
        } else if session.is_closed() {
            Progress::Ended(taken_over())
        } else if self.is_starting || (is_draining && self.session.is_loading(self.drain_mark)) {
            Progress::Loading
        } else {
            Progress::Dry
        }
    }

    /// The client has been told that its drain is over.
    pub fn end_drain(&mut self) {
        self.drain_mark = None;
    }

    fn take(&mut self, delivery: Delivery<'_>, outlet: &mut Outlet<'_>, pulled: &mut Pulled) {
        if let DeliveryKind::Event(event) = delivery.kind {
            return self.take_event(event, delivery.message, outlet, pulled);
        }
        let number = match delivery.ack {
            Ack::By(number) => Some(number),
            Ack::Later | Ack::Never => None,
        };
        if self.selector.as_ref().is_some_and(|selector| !selector.matches(&delivery.message)) {
            pulled.passed_over += 1;
            return pulled.to_acknowledge.extend(number);
        }
        let settlement = match (&mut self.unsettled, delivery.ack) {
            _ if self.settle_mode == SettleMode::Settled => {
                pulled.to_acknowledge.extend(number);
                Settlement::Settled
            }
            (_, Ack::Later) if self.settle_mode == SettleMode::Mixed => Settlement::Settled,
            (Some(unsettled), _) => Settlement::Receipt(unsettled.add(delivery.message, number)),
            (None, Ack::By(number)) => Settlement::Receipt(number),
            (None, Ack::Later) => Settlement::Receipt(IN_BATCH),
            (None, Ack::Never) => self.settlement_of_extra(),
        };

        outlet.send(settlement, |out| write(self.is_jms, delivery.message, delivery.repeats, out));
    }

    fn take_event(
        &mut self,
        event: &Event<'_>,
        message: Message<'_>,
        outlet: &mut Outlet<'_>,
        pulled: &mut Pulled,
    ) {
        if self.wants_events {
            return self.send_extra(message, outlet);
        }
        match event {
            Event::Start { .. } => {
                self.is_starting = false;
                outlet.engine.confirm_attach(outlet.link);
            }
            Event::Refused { reason, code } => {
                pulled.last_word = Some(Fault::new(super::faults::condition_of(code), &**reason))
            }
            Event::Replaced => pulled.last_word = Some(taken_over()),
            _ => {}
        }
    }

    /// Sends what no outcome matters for: an event, or the broker's answer to a request.
    pub fn send_extra(&self, message: Message<'_>, outlet: &mut Outlet<'_>) {
        outlet.send(self.settlement_of_extra(), |out| write(self.is_jms, message, 0, out));
    }

    /// Where acknowledgements count, only the messages that need one go unsettled. Elsewhere all do,
    /// since clients' examples accept every message, and some fail on one that is settled.
    fn settlement_of_extra(&self) -> Settlement {
        let has_window = self.wants_events && self.session.options().ack.is_some();
        if has_window || self.settle_mode == SettleMode::Settled {
            Settlement::Settled
        } else {
            Settlement::Unsettled
        }
    }

    /// Sends again what the client gave back, ahead of anything new.
    fn send_returned(&mut self, outlet: &mut Outlet<'_>) {
        let Some(unsettled) = &mut self.unsettled else { return };
        let keeps_picture =
            matches!(self.session.options().images, Some(Images::ThenDeltas | Images::Full));
        while unsettled.has_returned()
            && outlet.has_room()
            && let Some((receipt, copy)) = unsettled.next_returned()
        {
            outlet.send(Settlement::Receipt(receipt), |out| {
                write(self.is_jms, copy.message(), copy.failures, out)
            });
            if keeps_picture {
                self.disordered.insert(copy.message().subject.into());
            }
        }
        // An old update would otherwise have the last word in the client's picture.
        while !unsettled.has_returned()
            && let Some(subject) = self.disordered.pop_first()
        {
            self.session.correct(&subject);
        }
    }

    fn limit_courtesy(&mut self, outlet: &mut Outlet<'_>) {
        if !self.must_settle()
            && let Some(unsettled) = &mut self.unsettled
            && (unsettled.bytes() > COURTESY_BYTES || !unsettled.may_grow())
        {
            outlet.engine.forget_receipts(outlet.link, unsettled.forget_oldest());
        }
    }

    /// Acts on the client's outcome for a message. After a fault the link cannot go on.
    pub fn settle(
        &mut self,
        receipt: u64,
        outcome: Outcome,
        client: &mut Client,
    ) -> Result<(), Fault> {
        let is_returned = matches!(outcome, Outcome::Released | Outcome::Failed);
        self.has_accounted = is_returned;
        let Some(unsettled) = &mut self.unsettled else {
            if receipt != IN_BATCH {
                self.session.settle(receipt, stored_outcome(outcome), clock::now());
            } else if is_returned {
                let text =
                    "with dups_ok, a message inside a batch comes again only on the next link";
                return Err(Fault::new(Condition::NotImplemented, text));
            }
            return Ok(());
        };
        if is_returned {
            // Clients release all that they had fetched ahead, and can have tried only the oldest.
            let counts = outcome == Outcome::Failed || unsettled.is_oldest(receipt);
            let Some(copy) = unsettled.get_mut(receipt) else { return Ok(()) };
            copy.failures = copy.failures.saturating_add(counts.into());
            if !self.is_jms || copy.failures < DEFAULT_DELIVERIES {
                unsettled.give_back(receipt);
                return Ok(());
            }
            client.give_up_on(copy.message(), DeadReason::MaxDeliveries);
        }
        if let Some(number) = unsettled.remove(receipt).and_then(|copy| copy.number) {
            self.session.settle(number, broker::Outcome::Done, clock::now());
        }
        Ok(())
    }

    /// Makes the acceptance of a message part of a transaction. Returns false if the link has its
    /// own copy, for which the caller must [`Self::settle`] when the transaction ends.
    pub fn accept_in(&mut self, transaction: &mut Transaction, receipt: u64) -> bool {
        self.has_accounted = true;
        self.unsettled.is_none()
            && receipt != IN_BATCH
            && transaction.acknowledge(&self.session, receipt)
    }

    /// The client leaves in good order. That counts against its oldest message, unless it has just
    /// named those that failed: a closing JMS session does, and they must not count twice.
    pub fn leave(&self) {
        if self.is_jms {
            self.session.release_all(!self.has_accounted);
        }
    }
}

fn write(is_jms: bool, message: Message<'_>, delivery_count: u32, out: &mut Vec<u8>) {
    if is_jms {
        jms::write(message, delivery_count, out)
    } else {
        ordinary::write(message, delivery_count, out)
    }
}

fn stored_outcome(outcome: Outcome) -> broker::Outcome {
    match outcome {
        Outcome::Accepted => broker::Outcome::Done,
        Outcome::Failed => broker::Outcome::Failed,
        Outcome::Released => broker::Outcome::Released,
        Outcome::Rejected | Outcome::Undeliverable => broker::Outcome::Rejected,
    }
}

fn taken_over() -> Fault {
    Fault::new(Condition::Stolen, "the subscription was ended or taken over")
}
