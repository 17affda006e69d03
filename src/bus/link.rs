//! The link as a whole: bytes and the time go in, and bytes come out. It does no I/O.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use serde_json::json;

use super::admission::Admission;
use super::announcements::{self, Announcements};
use super::asking::Asking;
use super::cluster::Cluster;
use super::copying::Copying;
use super::inside::{self, Listener};
use super::instance::{Instance, SETTLE};
use super::intake::{Gap, Intake};
use super::ledger::BEAT_INTERVAL;
use super::mail::Request;
use super::moving::{Had, Move, Stage};
use super::nats::protocol::{self, Malformed, Operation, Parsed};
use super::nats::{Connection, Info, grace};
use super::questions::TOKEN_START;
use super::sender::Sender;
use super::shared::{Shared, refuse};
use super::stamp;
use super::subscriptions::{Role, Subscriptions};
use super::wire::{Beat, DeletionList};
use crate::broker::order::{DIRECT, Deletion};
use crate::broker::{Charge, Client, Counter, Message, Refusal, Vpn};
use crate::cache::Reason;
use crate::clock::{self, MILLISECOND, Nanos};
use crate::subject;

/// How often [`Link::tick`] must be called.
pub const TICK: Nanos = 50 * MILLISECOND;
/// Bytes of messages published under one hold of the routes.
const BATCH_BYTES: usize = 128 << 10;
/// The least time between two sendings of all deletions.
const DELETIONS_INTERVAL: Nanos = 2 * BEAT_INTERVAL;
/// More than a deletion takes as JSON, apart from its pattern.
const DELETION_LEN: usize = 200;

/// What a move asks of whoever holds the sockets.
pub enum MoveStep {
    /// Write this to the new server, and read nothing there yet.
    Write(Vec<u8>),
    /// Close the old socket, and use the new one from now on.
    Switch,
}

pub struct Link {
    cluster: Cluster,
    /// Publishes what comes from the bus.
    pub client: Client,
    /// Hears this node's events and recap requests.
    pub listener: Listener,
    announcements: Announcements,
    subscriptions: Subscriptions,
    sender: Sender,
    connection: Option<Connection>,
    /// The server has said that it is about to close its connections.
    pub is_server_lame: bool,
    moving: Option<Move>,
    /// Connections made so far.
    connections: u64,
    beats: u64,
    next_beat: Nanos,
    next_deletions: Nanos,
    last_run: Nanos,
    /// Holds a message's headers while it is published.
    scratch: Vec<u8>,
    charge: Charge,
}

impl Link {
    pub fn new(vpn: &Arc<Vpn>, shared: &Arc<Shared>, now: Nanos) -> Result<Self, Refusal> {
        let cluster = Cluster::new(vpn, shared, now);
        let announced = announcements::patterns(&shared.carried);
        let mut client = inside::connect(vpn);
        Ok(Self {
            listener: Listener::new(&mut client, &announced)?,
            client,
            announcements: Announcements::default(),
            subscriptions: subscriptions(&cluster, announced),
            sender: Sender::new(&cluster),
            connection: None,
            is_server_lame: false,
            moving: None,
            connections: 0,
            beats: 0,
            next_beat: 0,
            next_deletions: 0,
            last_run: now,
            scratch: Vec::new(),
            charge: Charge::new(&vpn.resources.memory),
            cluster,
        })
    }

    /// A server has accepted the login.
    pub fn connect(&mut self, max_payload: usize, now: Nanos) {
        self.cluster.vpn.monitor().raise("bus", || json!({"state": "connected"}));
        self.cluster.shared.change_admission(|admission| admission.max_payload = max_payload);
        self.cluster.shared.change_admission(Admission::forget_denials);
        let mut connection = Connection::new(max_payload, now);
        self.sender.listening.subscribe_all(&mut connection);
        self.connection = Some(connection);
        self.connections += 1;
        self.next_beat = now;
        self.sender.has_backlog = true;
        self.subscriptions.reset();
        self.cluster.note_connected(now);
    }

    pub fn disconnect(&mut self, now: Nanos) {
        self.cluster
            .vpn
            .monitor()
            .raise("bus", || json!({"state": "disconnected", "cut_off": true}));
        self.connection = None;
        self.is_server_lame = false;
        self.moving = None;
        self.cluster.note_disconnected(now);
    }

    pub fn connection(&mut self) -> Option<&mut Connection> {
        self.connection.as_mut()
    }

    /// Takes the whole operations at the start of `input`, or fewer if [`Self::client`] must wait
    /// first. Returns how many bytes it has used.
    pub fn receive(&mut self, input: &[u8], now: Nanos) -> Result<usize, Malformed> {
        self.wake(now);
        let mut rest = input;
        while !self.client.must_wait()
            && let Some(connection) = &mut self.connection
        {
            connection.note_heard(now);
            let Parsed::Whole(operation, len) = protocol::parse(rest)? else { break };
            match operation {
                Operation::Message { sid, message } => {
                    let role = self.subscriptions.role(sid, message.subject);
                    if self.moving.is_some() {
                        self.take_while_moving(role, message, &rest[..len], now);
                    } else if role.is_some_and(Role::is_for_clients) {
                        self.publish(&mut rest, now);
                        continue;
                    } else {
                        self.take_control(role, message, now);
                    }
                }
                Operation::Info(json) => self.take_info(json),
                Operation::Error(text) => {
                    self.take_error(subject::text(text).trim_matches('\''), now)
                }
                Operation::Ping => connection.send(b"PONG\r\n"),
                Operation::Pong => connection.take_pong(),
                Operation::Ok => {}
            }
            rest = &rest[len..];
        }
        Ok(input.len() - rest.len())
    }

    /// Takes one message, whose bytes are `operation`, unless it has come from the other server.
    #[cold]
    fn take_while_moving(
        &mut self,
        role: Option<Role>,
        message: Message<'_>,
        mut operation: &[u8],
        now: Nanos,
    ) {
        let is_stamped = stamp::unwrap(message.headers, &mut self.scratch).stamp.is_some();
        let is_from_client = matches!(role, Some(Role::Lane(_) | Role::Replies)) && !is_stamped;
        let is_repeat = match self.moving.as_mut().map(|moving| &mut moving.stage) {
            Some(Stage::Overlapping { had, .. }) => {
                had.add(&message, is_from_client);
                false
            }
            Some(Stage::PassingOver { had }) => had.is_repeat(&message, is_from_client),
            _ => false,
        };
        if is_repeat {
            return;
        } else if !role.is_some_and(Role::is_for_clients) {
            return self.take_control(role, message, now);
        }
        // One that shows a gap is offered twice.
        for _ in 0..2 {
            self.publish(&mut operation, now);
        }
    }

    /// Begins to move to another server, which has accepted the login.
    pub fn begin_move(&mut self, max_payload: usize, now: Nanos) {
        let Some(connection) = &mut self.connection else { return };
        self.subscriptions.keep(|role| !matches!(role, Role::Requests(_)), connection, now);
        self.moving = Some(Move {
            stage: Stage::Hushing { max_payload },
            until: now + grace(self.cluster.shared.timeout) / 2,
        });
    }

    /// Takes a move to its next stage, if it is time. The caller has the new server's socket.
    pub fn continue_move(&mut self, now: Nanos) -> Option<MoveStep> {
        let connection = self.connection.as_mut()?;
        let until =
            self.moving.as_ref().map(|moving| moving.until).filter(|&until| now >= until)?;
        if connection.caught_up_to < until {
            connection.ping_once_since(until, now);
            return None;
        }
        let until = now + grace(self.cluster.shared.timeout);
        match self.moving.take()?.stage {
            Stage::Hushing { max_payload } => {
                let mut next = Connection::new(max_payload, now);
                self.subscriptions.reset();
                self.subscriptions.keep(|role| !matches!(role, Role::Requests(_)), &mut next, now);
                self.sender.listening.subscribe_all(&mut next);
                let commands = next.unwritten().to_vec();
                next.note_written(commands.len());
                self.moving =
                    Some(Move { stage: Stage::Overlapping { next, had: Had::default() }, until });
                Some(MoveStep::Write(commands))
            }
            Stage::Overlapping { mut next, had } => {
                next.opened = self.connection.as_ref()?.opened;
                self.cluster
                    .shared
                    .change_admission(|admission| admission.max_payload = next.max_payload);
                self.connection = Some(next);
                self.is_server_lame = false;
                self.cluster.has_news = true;
                self.cluster.vpn.monitor().raise("bus", || json!({"state": "moved"}));
                self.moving = Some(Move { stage: Stage::PassingOver { had }, until });
                Some(MoveStep::Switch)
            }
            Stage::PassingOver { had } => {
                self.client.batch(clock::to_millis(now), |batch| {
                    had.doubtful_subjects()
                        .for_each(|subject| batch.mark_if_from(subject, DIRECT, Reason::BusLoss));
                });
                None
            }
        }
    }

    pub fn is_moving(&self) -> bool {
        self.moving.is_some()
    }

    /// Publishes the messages at the start of `input` that are for local clients, in one batch.
    fn publish(&mut self, input: &mut &[u8], now: Nanos) {
        let Self { cluster, client, announcements, subscriptions, scratch, .. } = self;
        let caught_up_to = self.connection.as_ref().map_or(0, |connection| connection.caught_up_to);
        let mut intake = Intake::new(cluster, caught_up_to, now);
        let enough = input.len().saturating_sub(BATCH_BYTES);
        let ended = client.batch(clock::to_millis(now), |batch| {
            while let Ok(Parsed::Whole(Operation::Message { sid, message }, len)) =
                protocol::parse(input)
            {
                match subscriptions.role(sid, message.subject) {
                    Some(Role::Lane(lane)) => intake.take(lane, message, batch, scratch)?,
                    Some(Role::Refusals) => intake.take_refusal(message, batch)?,
                    Some(Role::Replies) => intake.take_reply(message, batch, scratch),
                    Some(Role::Announcements) => {
                        announcements.take(message, intake.cluster, batch, now)
                    }
                    _ => break,
                }
                *input = &input[len..];
                if input.len() <= enough || batch.must_wait() {
                    break;
                }
            }
            Ok(())
        });
        let taken = intake.taken;
        cluster.vpn.monitor().add(Counter::BusIn, taken);
        if let Err(Gap(lane)) = ended {
            cluster.lose_in_lane(lane, now);
        }
    }

    fn take_control(&mut self, role: Option<Role>, message: Message<'_>, now: Nanos) {
        let Message { subject, payload, .. } = message;
        let cluster = &mut self.cluster;
        let read = match role {
            Some(Role::Beats) => {
                serde_json::from_slice(payload).map(|beat| cluster.hear(beat, now))
            }
            Some(Role::Deletions) => {
                serde_json::from_slice(payload).map(|list| cluster.take_deletions(list, now))
            }
            Some(Role::Copies) => match self.copying() {
                Some(mut copying) if subject.ends_with(b".copy") => {
                    serde_json::from_slice(payload).map(|request| copying.answer(&request))
                }
                Some(mut copying) => return copying.take_piece(payload, now),
                None => return,
            },
            Some(Role::Requests(_)) => {
                let asking = Asking { vpn: &cluster.vpn, shared: &cluster.shared };
                return Request::from_bus(&message)
                    .into_iter()
                    .for_each(|request| asking.post(request));
            }
            Some(Role::Answers) => {
                let token = subject::text(subject::tokens(subject).last().unwrap_or_default());
                return match token.strip_prefix(TOKEN_START).and_then(|number| number.parse().ok())
                {
                    Some(question) => cluster.shared.questions.hear(question, payload),
                    None => cluster.shared.mail.deliver(&message),
                };
            }
            _ => {
                return refuse(
                    cluster.vpn.monitor(),
                    subject,
                    "it came on another subject's subscription",
                );
            }
        };
        if let Err(error) = read {
            refuse(self.cluster.vpn.monitor(), subject, &error.to_string());
        }
    }

    fn copying(&mut self) -> Option<Copying<'_>> {
        let connection = self.connection.as_mut()?;
        Some(Copying { cluster: &mut self.cluster, sender: &mut self.sender, connection })
    }

    /// A server whose settings are reloaded may say that it has another limit.
    fn take_info(&mut self, json: &[u8]) {
        if let (Ok(Info { max_payload, ldm, .. }), Some(connection)) =
            (serde_json::from_slice(json), &mut self.connection)
        {
            self.is_server_lame |= ldm;
            connection.max_payload = max_payload;
            self.cluster.shared.change_admission(|admission| admission.max_payload = max_payload);
        }
    }

    /// The server closes the connection after any error but one of rights or limits.
    fn take_error(&mut self, error: &str, now: Nanos) {
        self.cluster.vpn.monitor().raise("bus", || json!({"state": "error", "error": error}));
        if let Some(quoted) = error.strip_prefix("Permissions Violation for Publish to ") {
            self.cluster
                .shared
                .change_admission(|admission| admission.deny(quoted.trim_matches('"').as_bytes()));
        } else if error.to_lowercase().contains("subscription") {
            self.subscriptions.deny(error, now);
            self.heed_denials(now);
        }
    }

    /// An instance loses messages for as long as it is denied its lanes, or the beats that count them.
    fn heed_denials(&mut self, now: Nanos) {
        for number in 0..self.cluster.instances.len() {
            let instance = &mut self.cluster.instances[number];
            let mut needed =
                instance.lanes.iter().flat_map(|&lane| [Role::Lane(lane), Role::Beats]);
            let is_denied = needed.any(|role| self.subscriptions.is_denied(role));
            if std::mem::replace(&mut instance.is_denied, is_denied) != is_denied {
                let cause = if is_denied { "denied" } else { "granted" };
                self.cluster.lose(cause, now, |instance| instance.number == number);
            }
        }
    }

    /// Notices that this process has stood still.
    fn wake(&mut self, now: Nanos) {
        let still = now.saturating_sub(self.last_run);
        if still >= 2 * BEAT_INTERVAL {
            self.excuse_silence(now);
        }
        if still >= self.cluster.shared.timeout && self.connection.is_some() {
            self.cluster.lose("stalled", now, |_| true);
        }
        self.last_run = now;
    }

    /// What the others have sent meanwhile is still unread.
    fn excuse_silence(&mut self, now: Nanos) {
        self.cluster.ledger.excuse_silence(now);
        self.connection.iter_mut().for_each(|connection| connection.note_heard(now));
    }

    /// Returns false if the server has been silent for so long that the connection must be closed.
    #[must_use]
    pub fn tick(&mut self, now: Nanos) -> bool {
        self.wake(now);
        self.cluster.shared.questions.expire(now);
        for instance in &self.cluster.instances {
            instance.tell_history(self.cluster.is_on_the_bus, now);
        }
        if !self.cluster.is_on_the_bus {
            self.cluster.distrust_departed_publishers();
        }
        let Some(connection) = &mut self.connection else { return true };
        if !connection.keep_alive(self.cluster.shared.timeout, now) {
            return false;
        }
        // By then the others know this node's clock, and have subscribed if they reconnected too.
        if !self.cluster.is_on_the_bus && now >= connection.opened + SETTLE {
            self.cluster.is_on_the_bus = true;
            self.cluster.shared.cut_off_publishers.lock().clear();
            self.cluster.vpn.ask_afresh(clock::to_millis(now));
            self.cluster.has_news = true;
            self.sender.send_some(&mut self.cluster, connection, now);
        }
        self.heed_denials(now);
        self.cluster.note_silence(now);
        let were_serving = self.serving();
        for number in 0..self.cluster.instances.len() {
            if !self.sender.has_backlog {
                self.cluster.instances[number].choose(&self.cluster.ledger, now);
            }
            self.copying().into_iter().for_each(|mut copying| copying.ask_for_page(number));
        }
        self.cluster.has_news |= self.serving() != were_serving;
        true
    }

    fn serving(&self) -> Vec<bool> {
        self.cluster.instances.iter().map(Instance::serves_others).collect()
    }

    /// Does a short share of what waits to be done, and fills the connection's output. It must
    /// follow every other call. Returns whether more could be done at once.
    pub fn work(&mut self, now: Nanos) -> bool {
        if std::mem::take(&mut self.cluster.has_walked) {
            // The time that it took is no stall, and no silence of the others.
            if now >= self.last_run + BEAT_INTERVAL {
                self.excuse_silence(now);
            }
            self.last_run = now;
        }
        self.wake(now);
        let mut has_more =
            self.listener.take(now, |message| announcements::send(message, &self.cluster));
        if self.announcements.has_due(now) && !self.client.must_wait() {
            self.client
                .batch(clock::to_millis(now), |batch| self.announcements.release(batch, now));
            has_more = true;
        }
        for number in 0..self.cluster.instances.len() {
            let has_adopted =
                self.copying().is_some_and(|mut copying| copying.advance(number, now));
            self.cluster.has_news |= has_adopted && self.cluster.instances[number].serves_others();
            has_more |= has_adopted;
        }
        self.fill_output(now);
        let held = self.cluster.instances.iter().map(Instance::footprint).sum::<usize>();
        self.charge.set(held + self.connection.as_ref().map_or(0, Connection::footprint));
        self.cluster.shared.last_run.store(now, Relaxed);
        has_more
    }

    fn fill_output(&mut self, now: Nanos) {
        if self
            .moving
            .as_ref()
            .is_some_and(|moving| !matches!(moving.stage, Stage::PassingOver { .. }))
        {
            return;
        }
        let Self { cluster, subscriptions, sender, connection: Some(connection), .. } = self else {
            // Their askers will have given up.
            return drop(self.cluster.shared.outgoing.take_replies());
        };
        let is_beat_due = std::mem::take(&mut cluster.has_news) || now >= self.next_beat;
        if is_beat_due {
            let wanted = |role| match role {
                Role::Requests(Some(number)) => cluster.instances[number].serves_others(),
                _ => true,
            };
            subscriptions.keep(wanted, connection, now);
        }
        if connection.has_room() {
            connection.send(&cluster.shared.outgoing.take_replies());
        }
        if cluster.is_on_the_bus {
            sender.send_some(cluster, connection, now);
            self.send_deletions(now);
        }
        if is_beat_due {
            self.beat(false, now);
            self.cluster.show();
        }
    }

    fn beat(&mut self, leaving: bool, now: Nanos) {
        let Some(connection) = &mut self.connection else { return };
        self.beats += 1;
        self.next_beat = now + BEAT_INTERVAL;
        let beat = Beat {
            connection: self.connections,
            number: self.beats,
            backlog: self.sender.has_backlog && !leaving,
            leaving,
            ..self.cluster.beat(now)
        };
        let subject = self.cluster.shared.internal("beat");
        let json = serde_json::to_vec(&beat).expect("a beat is plain data");
        connection.publish(Message::new(subject.as_bytes(), &json));
    }

    /// Sends those that were just made here, or all of them if some node lacks any.
    fn send_deletions(&mut self, now: Nanos) {
        let Some(connection) = &mut self.connection else { return };
        let mut known = self.cluster.shared.deletions.lock();
        let mut deletions = std::mem::take(&mut known.unsent);
        if std::mem::take(&mut self.cluster.deletions_differ) && now >= self.next_deletions {
            self.next_deletions = now + DELETIONS_INTERVAL;
            deletions = known.all().cloned().collect();
        }
        drop(known);
        // JSON at most doubles a pattern.
        let len = |deletion: &Deletion| DELETION_LEN + 2 * deletion.pattern.len();
        let Some(longest) = deletions.iter().map(len).max() else { return };
        let subject = self.cluster.shared.internal("deletions");
        for part in deletions.chunks((connection.max_payload / longest).max(1)) {
            let list = DeletionList { origin: self.cluster.ledger.id, deletions: part.into() };
            connection
                .publish(Message::new(subject.as_bytes(), json!(list).to_string().as_bytes()));
        }
    }

    /// Puts all that is queued into the output, and a last beat.
    pub fn leave(&mut self, now: Nanos) {
        // Clients are cut off by now, but may have been in the middle of a batch.
        self.cluster.vpn.without_publishers(|_| ());
        while self.listener.take(now, |message| announcements::send(message, &self.cluster)) {}
        if let Some(connection) = &mut self.connection {
            self.sender.send_all(&mut self.cluster, connection);
        }
        self.send_deletions(now);
        self.beat(true, now);
    }
}

fn subscriptions(cluster: &Cluster, announced: Vec<String>) -> Subscriptions {
    let Cluster { vpn, shared, ledger, instances, .. } = cluster;
    let mut all = Subscriptions::default();
    for (lane, pattern) in shared.carried.lanes.iter().enumerate() {
        all.add(Role::Lane(lane), pattern.clone());
    }
    all.add(Role::Refusals, shared.internal("refused"));
    all.add(Role::Beats, shared.internal("beat"));
    all.add(Role::Deletions, shared.internal("deletions"));
    all.add(Role::Copies, shared.internal(format_args!("to.{:x}.*", ledger.id)));
    all.add(Role::Answers, shared.inbox("*"));
    announced.into_iter().for_each(|pattern| all.add(Role::Announcements, pattern));
    let node = &vpn.resources.node_name;
    all.add(Role::Requests(None), format!("$CACHE.{node}"));
    all.add(Role::Requests(None), shared.internal(format_args!("ask.node.{node}.>")));
    for instance in instances.iter().filter(|instance| !instance.lanes.is_empty()) {
        let role = Role::Requests(Some(instance.number));
        let name = &instance.cache().name;
        instance.patterns.iter().for_each(|pattern| all.add(role, format!("$GET.{pattern}")));
        all.add(role, format!("$CACHE.{name}"));
        all.add(role, format!("$CACHE.{}", instance.cache().settings.distributed_cache));
        all.add(role, shared.internal(format_args!("ask.cluster.{name}.>")));
    }
    all
}
