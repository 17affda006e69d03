//! Who publishes each source, what is wanted of them, and what they have been asked.

use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::IndexMap;

use crate::cache::Reason;
use crate::clock::Millis;
use crate::listen::mama::mailbox::{Command, LinkHandle};
use crate::listen::mama::request::{Content, Purpose, Request, Source};

/// An unanswered request is not repeated for this long.
const ASK_SPACING: Millis = 5000;
/// An answer may be slow in coming, and is still expected for this long.
const UNANSWERED_MEMORY: Millis = 6 * ASK_SPACING;
const ANSWERED_MEMORY: Millis = 1000;
const MAX_ASKS: usize = 200_000;
const MAX_SOURCES: usize = 4096;
/// The ages at which an unidentified program is offered missing symbols. A subscriber has shown
/// itself before them.
const TRIAL_AGES: std::ops::Range<Millis> = 1000..10_000;

/// The name of the limit that a table has reached.
pub struct Full(pub &'static str);

/// What the cache holds of a subject.
#[derive(Clone, Copy)]
pub struct Held {
    pub is_book: bool,
    pub suspicion: Option<Reason>,
}

impl Held {
    pub fn is_good(self) -> bool {
        self.suspicion.is_none()
    }
}

#[derive(Default)]
pub struct Publishers {
    sources: HashMap<Source, SourceState>,
    asks: IndexMap<Vec<u8>, Ask, RandomState>,
    /// The stock bridge's single links whose programs have asked for no market data, with their times
    /// of arrival. Only an answer shows that such a program is a publisher.
    unidentified: Vec<(LinkHandle, Millis)>,
}

#[derive(Default)]
struct SourceState {
    listeners: Vec<LinkHandle>,
    /// The listeners that it has had. A new one has heard none of the earlier requests.
    arrivals: u64,
    wanted: IndexMap<Vec<u8>, Wanted, RandomState>,
}

struct Wanted {
    content: Content,
    links: usize,
}

struct Ask {
    request: Request,
    at: Millis,
    /// Those of its source, at the time.
    arrivals: u64,
    is_answered: bool,
    /// The connection on which an update came while the image was awaited.
    updated_on: Option<u64>,
}

impl Publishers {
    fn source(&mut self, source: &Source) -> Result<&mut SourceState, Full> {
        if self.sources.len() >= MAX_SOURCES && !self.sources.contains_key(source) {
            return Err(Full("openmama_sources"));
        }
        Ok(self.sources.entry(source.clone()).or_default())
    }

    pub fn want(&mut self, request: &Request) -> Result<(), Full> {
        let wanted = self.source(&request.source)?.wanted.entry(request.subject.clone());
        let wanted = wanted.or_insert(Wanted { content: request.content, links: 0 });
        wanted.links += 1;
        if request.content == Content::Book {
            wanted.content = Content::Book;
        }
        Ok(())
    }

    pub fn stop_wanting(&mut self, source: &Source, subject: &[u8]) {
        let Some(state) = self.sources.get_mut(source) else { return };
        let Some(wanted) = state.wanted.get_mut(subject) else { return };
        wanted.links -= 1;
        if wanted.links == 0 {
            state.wanted.swap_remove(subject);
        }
    }

    /// Up to `count` of the wanted subjects below the index `end`, which is moved down past them.
    /// A removal moves only the last subject, so such a walk misses none.
    pub fn wanted_below(&self, source: &Source, end: &mut usize, count: usize) -> Vec<Request> {
        let wanted = self.sources.get(source).map(|state| state.wanted.as_slice());
        let wanted = wanted.unwrap_or_default();
        let top = wanted.len().min(*end);
        *end = top.saturating_sub(count);
        let request = |(subject, wanted): (&Vec<u8>, &Wanted)| {
            Request::new(source, subject, wanted.content, Purpose::Subscribe)
        };
        wanted[*end..top].iter().map(request).collect()
    }

    /// Asks the source's publishers for an image, unless they have just been asked. Returns whether
    /// an answer may come. `content` counts where no subscriber or image says what the subject is.
    pub fn ask(
        &mut self,
        source: &Source,
        subject: &[u8],
        content: Content,
        held: Option<Held>,
        now: Millis,
    ) -> Result<bool, Full> {
        let state = self.sources.get(source);
        let is_pending = |ask: &Ask| {
            let is_heard = ask.arrivals == state.map_or(0, |state| state.arrivals);
            let is_spent = ask.is_answered && !held.is_some_and(Held::is_good);
            is_heard && !is_spent && now < ask.at + ASK_SPACING
        };
        if self.asks.get(subject).is_some_and(is_pending) {
            return Ok(true);
        }
        let content = match (held, state.and_then(|state| state.wanted.get(subject))) {
            (Some(Held { is_book: true, .. }), _) => Content::Book,
            (_, Some(wanted)) => wanted.content,
            _ => content,
        };
        // A publisher that has started afresh takes a recap request for an unknown symbol.
        let is_running = held.is_some_and(|held| {
            !matches!(held.suspicion, Some(Reason::PublisherGone | Reason::Restart))
        });
        let purpose = if is_running { Purpose::Recap } else { Purpose::Subscribe };
        let mut links = state.map(|state| state.listeners.clone()).unwrap_or_default();
        if links.is_empty() {
            links = self.unidentified_aged(TRIAL_AGES.start..Millis::MAX, now);
        }
        self.put(&Request::new(source, subject, content, purpose), &links, now)
    }

    /// Sends a request to those of `links` that may answer it. Returns whether there are any.
    pub fn put(
        &mut self,
        request: &Request,
        links: &[LinkHandle],
        now: Millis,
    ) -> Result<bool, Full> {
        let mut allowed = links.iter().filter(|link| link.may_publish(&request.subject)).peekable();
        if allowed.peek().is_none() {
            return Ok(false);
        }
        self.expect(request, now)?;
        for link in allowed {
            link.send(Command::Ask(request.clone()));
        }
        Ok(true)
    }

    /// Notes a request that is about to be sent.
    pub fn expect(&mut self, request: &Request, now: Millis) -> Result<(), Full> {
        if self.asks.len() >= MAX_ASKS && !self.asks.contains_key(&request.subject) {
            return Err(Full("openmama_requests"));
        }
        let arrivals = self.sources.get(&request.source).map_or(0, |state| state.arrivals);
        let ask = Ask {
            request: request.clone(),
            at: now,
            arrivals,
            is_answered: false,
            updated_on: None,
        };
        self.asks.insert(request.subject.clone(), ask);
        Ok(())
    }

    pub fn has_asks(&self) -> bool {
        !self.asks.is_empty()
    }

    /// Notes a message that was published on `connection`. `is_image` is asked only if it matters.
    ///
    /// An image sent as a reply may travel on another connection than the updates, and fall behind
    /// them. The cache has then lost those updates, so a recap is asked for, which comes among them.
    pub fn note_published(
        &mut self,
        subject: &[u8],
        connection: u64,
        is_image: impl FnOnce() -> bool,
        now: Millis,
    ) -> Result<(), Full> {
        let Some(ask) = self.asks.get_mut(subject).filter(|ask| !ask.is_answered) else {
            return Ok(());
        };
        ask.is_answered = is_image();
        if !ask.is_answered {
            ask.updated_on = Some(connection);
        } else if ask.updated_on.is_some_and(|other| other != connection) {
            let request = Request { purpose: Purpose::Recap, ..ask.request.clone() };
            let listeners = self.sources.get(&request.source).map(|state| state.listeners.clone());
            self.put(&request, &listeners.unwrap_or_default(), now)?;
        }
        Ok(())
    }

    /// Forgets the old requests among up to `count` below the index `end`, which is moved down.
    pub fn expire_asks_below(&mut self, end: &mut usize, count: usize, now: Millis) {
        let top = self.asks.len().min(*end);
        *end = top.saturating_sub(count);
        for index in (*end..top).rev() {
            let ask = &self.asks[index];
            if now >= ask.at + if ask.is_answered { ANSWERED_MEMORY } else { UNANSWERED_MEMORY } {
                self.asks.swap_remove_index(index);
            }
        }
    }

    pub fn add_listener(&mut self, source: &Source, link: &LinkHandle) -> Result<(), Full> {
        let state = self.source(source)?;
        if !state.listeners.contains(link) {
            state.listeners.push(link.clone());
            state.arrivals += 1;
        }
        Ok(())
    }

    /// An unidentified program has answered the request for `subject`, so its `links` are listeners.
    /// It may have none left. Returns the source, if that now has no listener.
    pub fn identify(
        &mut self,
        subject: &[u8],
        links: &[LinkHandle],
    ) -> Result<Option<Source>, Full> {
        let Some(source) = self.asks.get(subject).map(|ask| ask.request.source.clone()) else {
            return Ok(None);
        };
        for link in links {
            if !self.source(&source)?.listeners.contains(link) {
                self.add_listener(&source, link)?;
                link.send(Command::Listen { source: source.clone(), subject: subject.to_vec() });
            }
        }
        let state = self.source(&source)?;
        state.arrivals = state.arrivals.max(1);
        Ok(state.listeners.is_empty().then_some(source))
    }

    /// Takes a link off the sources that `picks` names. Returns those that it was the last listener of.
    pub fn remove_listener(
        &mut self,
        link: &LinkHandle,
        picks: impl Fn(&Source) -> bool,
    ) -> Vec<Source> {
        let mut abandoned = Vec::new();
        for (source, state) in &mut self.sources {
            if state.listeners.contains(link) && picks(source) {
                state.listeners.retain(|other| other != link);
                abandoned.extend(state.listeners.is_empty().then(|| source.clone()));
            }
        }
        abandoned
    }

    /// The sources that have had a listener, and have none now.
    pub fn abandoned(&self) -> Vec<Source> {
        let is_abandoned = |state: &SourceState| state.arrivals > 0 && state.listeners.is_empty();
        let sources = self.sources.iter().filter(|(_, state)| is_abandoned(state));
        sources.map(|(source, _)| source.clone()).collect()
    }

    /// The sources of market data that nobody listens for. Those that nobody has used are forgotten.
    pub fn unserved(&mut self) -> Vec<Source> {
        self.sources.retain(|_, state| state.arrivals > 0 || !state.wanted.is_empty());
        let sources = self.sources.iter().filter(|(_, state)| state.listeners.is_empty());
        sources.map(|(source, _)| source.clone()).filter(|source| !source.is_dictionary()).collect()
    }

    pub fn add_unidentified(&mut self, link: LinkHandle, now: Millis) {
        self.unidentified.push((link, now));
    }

    pub fn remove_unidentified(&mut self, link: &LinkHandle) {
        self.unidentified.retain(|(other, _)| other != link);
    }

    /// The unidentified links that are due to be offered missing symbols.
    pub fn on_trial(&self, now: Millis) -> Vec<LinkHandle> {
        self.unidentified_aged(TRIAL_AGES, now)
    }

    fn unidentified_aged(&self, ages: std::ops::Range<Millis>, now: Millis) -> Vec<LinkHandle> {
        let aged = self
            .unidentified
            .iter()
            .filter(|(_, since)| ages.contains(&now.saturating_sub(*since)));
        aged.map(|(link, _)| link.clone()).collect()
    }
}
