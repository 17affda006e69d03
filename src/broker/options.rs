//! The options of a `$SUB` subscription, and the events that it receives.

use std::borrow::Cow;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use super::reserved::is_queue;
use super::selector::Selector;
use crate::market::Encoding;
use crate::market::view::{Lens, View};
use crate::moment::{BadMoment, Moment};
use crate::store::history::Hole;
pub use crate::store::journal::Role;
use crate::{moment, subject};

pub const PREFIX: &[u8] = b"$SUB.";
pub const EVENT_SUBJECT: &[u8] = b"$SUB.event";
const DEFAULT_WINDOW: usize = 4096;
const MAX_NAME_BYTES: usize = 255;
const ACK_WAITS: RangeInclusive<Duration> =
    Duration::from_millis(1)..=Duration::from_secs(365 * 24 * 3600);
/// The `max_deliveries` of queues and of JMS.
pub const DEFAULT_DELIVERIES: u32 = 10;
/// Below the 65,536 messages at which the strictest stock client starts to drop.
pub const MAX_WINDOW: usize = 32_768;
/// With `ack=dups_ok`. It is well below the 64 MiB at which the strictest stock client drops.
const DEFAULT_WINDOW_BYTES: u64 = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Images {
    /// Each image, then every later message.
    ThenDeltas,
    /// Each image, and again whenever it changes.
    Full,
    /// Each image, and nothing more.
    Only,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AckMode {
    Each,
    DupsOk,
}

/// How a subscriber acknowledges, and how much it may have unacknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Acknowledging {
    pub mode: AckMode,
    pub messages: usize,
    pub payload_bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Options {
    pub images: Option<Images>,
    /// The least time between conflated messages of a subject. Zero conflates only while behind.
    pub conflate: Option<Duration>,
    /// Trades are conflated too.
    pub latest: bool,
    /// With images, it implies the normal form. Without, it is a filter of messages.
    pub view: Option<Arc<View>>,
    pub format: Option<Encoding>,
    pub ack: Option<Acknowledging>,
    /// For a queue, its subject.
    pub durable: Option<String>,
    pub membership: Membership,
    /// It begins in history, with the images as they were then.
    pub from: Option<Moment>,
    /// It ends in history, and is never live.
    pub to: Option<Moment>,
}

/// The terms on which a session takes part in its durable or queue.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Membership {
    pub role: Role,
    /// The durable must exist already.
    pub resume: bool,
    pub ack_wait: Option<Duration>,
    pub max_deliveries: Option<u32>,
    pub selector: Option<Selector>,
    /// The durable ends with its last member.
    pub temporary: bool,
    /// A durable of this name with another pattern or selector is deleted, unless it is in use.
    pub redefines: bool,
}

impl Options {
    /// Splits what follows `$SUB.` into options and a pattern. The error is for the subscriber.
    pub fn parse(text: &str) -> Result<(Self, &str), String> {
        let (list, pattern) = text.split_once('.').ok_or("expected $SUB.<options>.<pattern>")?;
        let mut options = Self::default();
        let (mut mode, mut window, mut window_bytes) = (None, None, None);
        let (mut full, mut snapshot, mut image) = (false, false, false);
        let mut view = ViewOptions::default();
        for option in list.split(',') {
            let bad = |expected: &str| format!("bad option {option:?}: expected {expected}");
            match option.split_once('=').map_or((option, None), |(name, value)| (name, Some(value)))
            {
                ("live", None) => {}
                ("image", None) => image = true,
                ("full", None) => full = true,
                ("snapshot", None) => snapshot = true,
                ("conflate", None) => _ = options.conflate.get_or_insert_default(),
                ("latest", None) => options.latest = true,
                ("normal", None) => view.normal = true,
                (name @ ("fields" | "depth" | "where"), Some(value)) => view.set(name, value)?,
                ("interval", Some(value)) => {
                    let interval = humantime::parse_duration(value).ok().filter(|d| !d.is_zero());
                    options.conflate = Some(interval.ok_or_else(|| bad("a time such as 250ms"))?);
                }
                ("format", Some(value)) => {
                    let format = Encoding::ALL.into_iter().find(|format| format.name() == value);
                    options.format = Some(format.ok_or_else(|| bad("json, qpidmsg or omnm"))?);
                }
                ("ack", Some("each")) => mode = Some(AckMode::Each),
                ("ack", Some("dups_ok")) => mode = Some(AckMode::DupsOk),
                ("ack", _) => return Err(bad("ack=each or ack=dups_ok")),
                ("window", Some(value)) => {
                    let size = value.parse().ok().filter(|size| (1..=MAX_WINDOW).contains(size));
                    window = Some(size.ok_or_else(|| bad(&format!("1 to {MAX_WINDOW}")))?);
                }
                ("window_bytes", Some(value)) => {
                    let size = value.parse::<ByteSize>().ok().filter(|size| size.0 > 0);
                    window_bytes = Some(size.ok_or_else(|| bad("a size such as 4MiB"))?.0);
                }
                ("durable", Some(name)) if name.len() > MAX_NAME_BYTES => {
                    return Err(format!("a durable's name must have 1 to {MAX_NAME_BYTES} bytes"));
                }
                ("durable", Some(name)) if !name.is_empty() => options.durable = Some(name.into()),
                ("from", Some(value)) => options.from = Some(moment(value)?),
                ("to", Some(value)) => options.to = Some(moment(value)?),
                ("shared", None) => options.membership.role = Role::Shares,
                ("resume", None) => options.membership.resume = true,
                ("ack_wait", Some(value)) => {
                    let wait = humantime::parse_duration(value)
                        .ok()
                        .filter(|wait| ACK_WAITS.contains(wait));
                    options.membership.ack_wait =
                        Some(wait.ok_or_else(|| bad("a time from 1ms to 365d"))?);
                }
                ("max_deliveries", Some(value)) => {
                    let most = value.parse().ok().filter(|&most| most > 0);
                    options.membership.max_deliveries =
                        Some(most.ok_or_else(|| bad("a count from 1"))?);
                }
                _ => return Err(format!("unknown option {option:?}")),
            }
        }
        let images = [(snapshot, Images::Only), (full, Images::Full), (image, Images::ThenDeltas)];
        options.images = images.into_iter().find_map(|(asked, images)| asked.then_some(images));
        if is_queue(pattern.as_bytes()) {
            options.consume_queue(pattern)?;
        }
        if options.durable.is_none() && options.membership != Membership::default() {
            return Err(
                "shared, resume, ack_wait and max_deliveries need a durable or a queue".into()
            );
        }
        if options.durable.is_some() && (options.images.is_some() || options.conflate.is_some()) {
            return Err(
                "a durable or a queue cannot go with an option that sends images or conflates"
                    .into(),
            );
        }
        options.view = view.into_view(options.images.is_some())?;
        if options.durable.is_some() && options.view.is_some() {
            return Err("a durable or a queue cannot go with where".into());
        }
        if options.from.is_some() && options.images.is_none() {
            return Err("from needs image, full or snapshot".into());
        }
        if options.to.is_some()
            && (options.from.is_none() || snapshot || options.conflate.is_some())
        {
            return Err("to needs from, and cannot go with snapshot, conflate or interval".into());
        }
        if options.latest && options.conflate.is_none() {
            return Err("latest needs conflate or interval".into());
        }
        let has_window = window.is_some() || window_bytes.is_some();
        if mode.is_some() || has_window || options.durable.is_some() {
            let mode = mode.unwrap_or(AckMode::Each);
            let default_bytes =
                if mode == AckMode::DupsOk { DEFAULT_WINDOW_BYTES } else { u64::MAX };
            options.ack = Some(Acknowledging {
                mode,
                messages: window.unwrap_or(DEFAULT_WINDOW),
                payload_bytes: window_bytes.unwrap_or(default_bytes),
            });
        }
        Ok((options, pattern))
    }

    /// Makes these the options of a consumer of the queue with this subject.
    pub fn consume_queue(&mut self, subject: &str) -> Result<(), String> {
        if !subject::is_literal(subject.as_bytes()) {
            return Err("a queue is consumed by its name, with no wildcard".into());
        } else if self.durable.replace(subject.into()).is_some() {
            return Err("durable cannot go with a queue".into());
        }
        self.membership.role = Role::Shares;
        self.membership.max_deliveries.get_or_insert(DEFAULT_DELIVERIES);
        Ok(())
    }

    /// Whether messages reach the session exactly as they were published.
    pub fn takes_messages_unread(&self) -> bool {
        self.images.is_none() && self.durable.is_none() && !self.reads_fields()
    }

    /// `view` must be this one's.
    pub fn new_lens(&self, view: &Arc<View>) -> Arc<Lens> {
        Arc::new(Lens::new(view.clone(), self.images == Some(Images::Full)))
    }

    pub fn reads_fields(&self) -> bool {
        self.format.is_some() || self.conflate.is_some() || self.view.is_some()
    }

    /// Whether the session is sent only what a picture needs, in one spelling.
    #[inline]
    pub fn is_normal(&self) -> bool {
        self.view.is_some() && self.images.is_some()
    }
}

/// The options that make up a view, as they are met.
#[derive(Default)]
struct ViewOptions {
    normal: bool,
    fields: Option<Vec<String>>,
    depth: Option<usize>,
    filter: Option<String>,
}

impl ViewOptions {
    fn set(&mut self, name: &str, value: &str) -> Result<(), String> {
        let is_repeated = match name {
            "fields" => {
                let names = value.split('+').map(decode).collect::<Result<_, _>>()?;
                self.fields.replace(names).is_some()
            }
            // The view refuses zero, and says what it takes.
            "depth" => self.depth.replace(value.parse().unwrap_or(0)).is_some(),
            _ => self.filter.replace(decode(value)?).is_some(),
        };
        if is_repeated { Err(format!("{name} is given twice")) } else { Ok(()) }
    }

    fn into_view(self, has_images: bool) -> Result<Option<Arc<View>>, String> {
        let Self { normal, fields, depth, filter } = self;
        if !has_images && (normal || fields.is_some() || depth.is_some()) {
            return Err("normal, fields and depth need image, full or snapshot".into());
        }
        View::if_asked(normal, fields.as_deref(), depth, filter.as_deref())
            .map_err(|error| error.to_string())
    }
}

fn moment(value: &str) -> Result<Moment, String> {
    let advice = "; a dot would end the options, and is written %2E";
    decode(value)?.parse().map_err(|bad: BadMoment| format!("{bad}{advice}"))
}

/// Undoes the percent-encoding of an option's value.
pub fn decode(value: &str) -> Result<String, String> {
    let is_escape = |rest: &str| {
        rest.as_bytes().get(..2).is_some_and(|digits| digits.iter().all(u8::is_ascii_hexdigit))
    };
    if !value.split('%').skip(1).all(is_escape) {
        return Err(format!("bad percent-encoding in {value:?}: a % itself is written %25"));
    }
    let text = percent_encoding::percent_decode_str(value).decode_utf8();
    text.map(Cow::into_owned).map_err(|_| format!("{value:?} does not decode to UTF-8"))
}

/// What a `$SUB` subscriber is told, in order among its messages.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "kebab-case")]
pub enum Event<'a> {
    Start {
        pattern: Cow<'a, str>,
        /// The subscription has made its durable or queue.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        created: bool,
    },
    EndOfImages {
        images: u64,
    },
    Loss {
        dropped: u64,
    },
    Mended,
    Suspect {
        subject: Cow<'a, str>,
        reason: Cow<'a, str>,
    },
    Ok {
        subject: Cow<'a, str>,
    },
    Refused {
        reason: Cow<'a, str>,
        /// As in a request's error, for protocols that have their own name for each.
        #[serde(skip)]
        code: &'static str,
    },
    Replaced,
    /// Messages may be missing between these times.
    HistoryGap {
        from: String,
        to: String,
    },
    EndOfHistory {
        messages: u64,
    },
    /// What follows is no longer from history.
    Live,
}

impl<'a> Event<'a> {
    /// `reason` is empty for a subject that has recovered.
    pub fn mark(subject: Cow<'a, str>, reason: &'a [u8]) -> Self {
        match reason {
            [] => Self::Ok { subject },
            reason => Self::Suspect { subject, reason: subject::text(reason) },
        }
    }

    pub fn refused(code: &'static str, reason: impl ToString) -> Self {
        Self::Refused { reason: reason.to_string().into(), code }
    }

    pub fn gap(Hole { from, to }: Hole) -> Self {
        Self::HistoryGap { from: moment::text(from), to: moment::text(to) }
    }

    pub fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("an event is plain data")
    }
}

/// Options that are accepted go together.
#[cfg(any(test, fuzzing))]
pub fn fuzz(bytes: &[u8]) {
    if let Ok((options, _)) = Options::parse(&String::from_utf8_lossy(bytes)) {
        assert!(options.ack.is_none_or(|ack| (1..=MAX_WINDOW).contains(&ack.messages)));
        assert!(options.from.is_none() || options.images.is_some());
        assert!(!options.latest || options.conflate.is_some());
        assert!(options.durable.is_none() || (options.ack.is_some() && options.images.is_none()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_end_at_the_first_dot() {
        let (options, pattern) =
            Options::parse("image,interval=250ms,conflate,window=8.md.>").unwrap();
        let expected = Options {
            images: Some(Images::ThenDeltas),
            conflate: Some(Duration::from_millis(250)),
            ack: Some(Acknowledging { mode: AckMode::Each, messages: 8, payload_bytes: u64::MAX }),
            ..Options::default()
        };
        assert_eq!((options, pattern), (expected, "md.>"));
        for bad in ["image", "imag.x", ".x", "window=0.x", "window=32769.x", "durable=a,full.x"] {
            assert!(Options::parse(bad).is_err(), "{bad}");
        }
    }

    proptest::proptest! {
        #![proptest_config(crate::seeded(512))]
        #[test]
        fn accepted_options_are_consistent(
            text in r"((image|durable=a?|window=-?[0-9]{1,6}|interval=[0-9]{1,20}s|ack=each|latest|shared|(from|to)=-?[0-9]{1,20}s?|ack_wait=[0-9]{1,20}s|(fields|depth|where)=[a2%+=]{0,5}|.),?){1,3}\.x",
        ) {
            fuzz(text.as_bytes());
        }
    }
}
