//! One node: a real broker and link, with a clock of its own and a disk that outlives its runs.

use std::collections::{BTreeMap, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fastrand::Rng;
use futures_util::FutureExt;
use parking_lot::Mutex;
use serde_json::Value;

use super::checker::Held;
use super::server::{MAX_PAYLOAD, Server};
use crate::broker::admin::Admin;
use crate::broker::options::Options;
use crate::broker::order::DIRECT;
use crate::broker::{
    Account, Client, Counter, DeliveryKind, Hello, Import, Message, Resources, Upkeep, Vpn,
};
use crate::bus::deletions::Deletions;
use crate::bus::handle::Handle;
use crate::bus::link::{Link, TICK};
use crate::bus::mail::Mail;
use crate::bus::shared::{SaveDeletions, Shared};
use crate::cache::{Cache, Caches, Position, Reason, SavedImage, Serving};
use crate::clock::{self, MILLISECOND, Nanos};
use crate::settings::{self, Settings};

/// About the year 2027.
const EPOCH: Nanos = 1_800_000_000_000 * MILLISECOND;
const HOUR: Nanos = 3_600_000 * MILLISECOND;

/// What a feed has done that the node has not read yet.
enum Input {
    Attach(usize),
    Detach(usize),
    Publish { feed: usize, subject: String, payload: String },
}

/// One run of the node's process.
struct Run {
    vpn: Arc<Vpn>,
    shared: Arc<Shared>,
    link: Link,
    upkeep: Upkeep,
    feeds: BTreeMap<usize, Client>,
    unread: VecDeque<Input>,
    next_tick: Nanos,
}

pub struct Node {
    number: usize,
    settings: settings::Cache,
    folder: PathBuf,
    random: Rng,
    /// What its clock showed at the true time zero.
    epoch: Nanos,
    drift_ppm: i64,
    run: Option<Run>,
    pub is_paused: bool,
    saved_images: Vec<u8>,
    /// How the saved images are marked when they are loaded.
    saved_mark: Reason,
    saved_deletions: Arc<Mutex<Option<Vec<u8>>>>,
}

impl Node {
    pub fn new(number: usize, settings: settings::Cache, folder: &Path, mut random: Rng) -> Self {
        let skew = [1, 5 * MILLISECOND, 10_000 * MILLISECOND, 24 * HOUR][random.usize(..4)];
        Self {
            number,
            settings,
            folder: folder.join(number.to_string()),
            epoch: EPOCH + random.u64(..skew),
            drift_ppm: random.i64(-400..400),
            random,
            run: None,
            is_paused: false,
            saved_images: Vec::new(),
            saved_mark: Reason::Crash,
            saved_deletions: Arc::default(),
        }
    }

    /// Makes this node's the clock of the thread, and returns what it shows at the true time `now`.
    fn enter(&self, now: Nanos) -> Nanos {
        let own =
            (self.epoch + now).strict_add_signed(now.cast_signed() * self.drift_ppm / 1_000_000);
        clock::pretend(own);
        own
    }

    pub fn is_up(&self) -> bool {
        self.run.is_some()
    }

    pub fn start(&mut self, now: Nanos) {
        let time = self.enter(now);
        let name = format!("node-{}", self.number);
        let resources = Resources::new(&Settings {
            name,
            data_dir: self.folder.clone(),
            ..Settings::default()
        });
        let caches = Caches::new(vec![Cache::standard(self.settings.clone())]);
        let vpn =
            Vpn::open("default", &Default::default(), caches, &self.folder, resources).unwrap();
        for image in SavedImage::read_all(&self.saved_images).unwrap() {
            let how = Import { mark: Some(self.saved_mark), replace: true };
            vpn.maintain(clock::now(), |router| router.import(&image, how)).unwrap();
        }
        self.saved_mark = Reason::Crash;
        let disk = self.saved_deletions.clone();
        let deletions = disk.lock().as_deref().map(|bytes| Deletions::read(bytes).unwrap());
        let save: SaveDeletions = Box::new(move |bytes| {
            *disk.lock() = Some(bytes.into());
            Ok(())
        });
        let id = self.random.u64(DIRECT + 1..);
        let (mail, _) = Mail::new(&vpn.resources.memory);
        let shared = Shared::new(
            &vpn,
            id,
            &settings::Bus {
                subjects: vec!["md.>".into()],
                timeout: settings::USUAL_TIMEOUT,
                ..Default::default()
            },
            mail,
            (deletions.unwrap_or_default(), save),
            time,
        );
        shared.change_admission(|admission| admission.max_payload = MAX_PAYLOAD);
        let link = Link::new(&vpn, &shared, time).unwrap();
        vpn.join_bus(Arc::new(Handle::new(&vpn, &shared).0));
        self.run = Some(Run {
            upkeep: Upkeep::new(vpn.clone()),
            vpn,
            shared,
            link,
            feeds: BTreeMap::new(),
            unread: VecDeque::new(),
            next_tick: now,
        });
    }

    pub fn save(&mut self, now: Nanos) {
        self.enter(now);
        if let Some(run) = self.run.as_ref().filter(|_| !self.is_paused) {
            self.saved_images.clear();
            run.vpn.export(Position::default(), usize::MAX, |_, _| true, &mut self.saved_images);
        }
    }

    pub fn stop(&mut self, is_clean: bool, server: &mut Server, now: Nanos) {
        let time = self.enter(now);
        if let Some(run) = self.run.as_mut().filter(|_| is_clean) {
            run.link.leave(time);
            run.write(self.number, server, now);
            server.drain(self.number, now);
            self.save(now);
            self.saved_mark = Reason::Restart;
        }
        server.close(self.number);
        self.run = None;
    }

    pub fn attach(&mut self, feed: usize, now: Nanos) {
        self.give(Input::Attach(feed), now);
    }

    pub fn detach(&mut self, feed: usize, now: Nanos) {
        self.give(Input::Detach(feed), now);
    }

    pub fn publish(&mut self, feed: usize, subject: &str, payload: String, now: Nanos) {
        self.give(Input::Publish { feed, subject: subject.into(), payload }, now);
    }

    fn give(&mut self, input: Input, now: Nanos) {
        self.enter(now);
        if let Some(run) = &mut self.run {
            run.unread.push_back(input);
            if !self.is_paused {
                run.read_feeds();
            }
        }
    }

    /// Does what is due. Returns the recap requests that its feeds have heard.
    pub fn run(&mut self, server: &mut Server, now: Nanos) -> Vec<(usize, String)> {
        let time = self.enter(now);
        let Some(run) = self.run.as_mut().filter(|_| !self.is_paused) else { return Vec::new() };
        // After a pause, any of the node's threads may be the first to run.
        let mut turns = [0, 1, 2, 3];
        self.random.shuffle(&mut turns);
        for turn in turns {
            match turn {
                0 => run.shared.stalls.lock().pulse(time),
                1 => run.read_feeds(),
                2 => run.read_bus(self.number, server, now),
                _ if now >= run.next_tick => {
                    run.next_tick = now + TICK;
                    run.tick(self.number, server);
                }
                _ => {}
            }
        }
        while run.upkeep.do_some(clock::now()) {}
        run.work();
        run.write(self.number, server, now);
        let mut requests = Vec::new();
        for (&feed, client) in &run.feeds {
            client.connection().outbox.pull_all(clock::now(), |delivery| {
                if !matches!(delivery.kind, DeliveryKind::Event(_)) {
                    let subject = &delivery.message.subject["$RECAP.".len()..];
                    requests.push((feed, String::from_utf8(subject.into()).unwrap()));
                }
                true
            });
        }
        requests
    }

    fn admin(&self, now: Nanos) -> Admin {
        self.enter(now);
        Admin::new(self.run.as_ref().unwrap().vpn.clone(), Account::unrestricted("default"))
    }

    pub fn delete(&mut self, pattern: &str, now: Nanos) {
        if let Some(run) = &mut self.run {
            run.read_feeds();
        }
        self.admin(now).delete_images(pattern).unwrap();
    }

    pub fn ask_if_absent(&self, subject: &str, now: Nanos) {
        if self.held(subject, now).is_none() {
            self.admin(now).recap(subject).unwrap();
        }
    }

    /// The image that an `image` subscriber of this node would have.
    pub fn held(&self, subject: &str, now: Nanos) -> Option<Held> {
        self.enter(now);
        let cache = &self.run.as_ref()?.vpn.caches().all[0];
        let (locked, slot) = cache.lock(subject.as_bytes());
        let image = locked.image(slot?)?;
        let mut payload = Vec::new();
        image.serve(
            Serving::default(),
            cache.dictionary(image.subject()),
            &mut Vec::new(),
            &mut payload,
        );
        let Ok(Value::Object(fields)) = serde_json::from_slice(&payload) else {
            panic!("not JSON")
        };
        Some(Held { is_ok: image.suspicion().is_none(), fields })
    }

    pub fn images_copied(&self) -> u64 {
        self.run.as_ref().map_or(0, |run| run.vpn.monitor().count(Counter::BusCopied))
    }
}

/// Lets a client go on that has had its turn. Nothing here is slow enough to wait for.
fn end_turn(client: &mut Client) {
    while client.must_wait() {
        client.wait().now_or_never();
    }
}

impl Run {
    fn read_feeds(&mut self) {
        while let Some(input) = self.unread.pop_front() {
            match input {
                Input::Attach(feed) if self.feeds.contains_key(&feed) => {}
                Input::Attach(feed) => {
                    let mut client = Client::inside(&self.vpn, Hello::default());
                    let session = client.open(b"1"[..].into(), "", Some(Options::default()), None);
                    client.follow(&session.unwrap(), b"$RECAP.md.>").unwrap();
                    self.feeds.insert(feed, client);
                }
                Input::Detach(feed) => drop(self.feeds.remove(&feed)),
                Input::Publish { feed, subject, payload } => {
                    let client = self.feeds.get_mut(&feed).unwrap();
                    let message = Message::new(subject.as_bytes(), payload.as_bytes());
                    let result = client.batch(clock::now(), |batch| batch.publish(message));
                    assert_eq!(result.is_ok(), payload.len() < MAX_PAYLOAD);
                    end_turn(client);
                }
            }
        }
    }

    fn read_bus(&mut self, number: usize, server: &mut Server, now: Nanos) {
        if self.link.connection().is_some() && !server.is_open(number) {
            self.link.disconnect(clock::nanos());
            self.work();
        }
        while let Some(bytes) = server.read(number, now) {
            assert_eq!(self.link.receive(&bytes, clock::nanos()), Ok(bytes.len()));
            self.work();
        }
    }

    fn tick(&mut self, number: usize, server: &mut Server) {
        self.upkeep.tick(clock::now());
        if !self.link.tick(clock::nanos()) {
            server.close(number);
            self.link.disconnect(clock::nanos());
        } else if self.link.connection().is_none() && server.accept(number) {
            self.link.connect(MAX_PAYLOAD, clock::nanos());
        }
        self.work();
    }

    fn work(&mut self) {
        loop {
            end_turn(&mut self.link.client);
            if !self.link.work(clock::nanos()) {
                return;
            }
        }
    }

    fn write(&mut self, number: usize, server: &mut Server, now: Nanos) {
        if let Some(connection) = self.link.connection().filter(|open| !open.unwritten().is_empty())
        {
            server.write(number, connection.unwritten().into(), now);
            connection.note_written(connection.unwritten().len());
        }
    }
}
