//! The flags of `loadgen run`.

use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;

use clap::{Parser, ValueEnum};

#[derive(Clone, Copy, ValueEnum)]
pub enum FeedKind {
    /// Opaque payloads of --size bytes, on the subjects in turn
    Raw,
    /// An image of 40 fields for each subject, then quotes of the same 8, on the subjects in turn
    Quotes,
    /// Images of 38 fields, quotes of 4 to 9 and trades of 8 to 12, on symbols picked by Zipf's law
    Equities,
    /// Order-by-order books, with one entry in each update
    Orders,
    /// The JSON lines of --file, plain or gzipped
    Recorded,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Pick {
    /// Every subject is as likely as any other
    Evenly,
    /// A subject is as likely as its share of the messages
    Busy,
}

#[derive(Parser)]
pub struct Options {
    /// The server's NATS port on 127.0.0.1
    #[arg(long)]
    pub port: u16,
    /// The server's process, whose CPU time is reported
    #[arg(long)]
    pub pid: Option<u32>,

    #[arg(long, value_enum, default_value = "raw")]
    pub feed: FeedKind,
    /// The start of every subject [default: load for raw payloads, otherwise md]
    #[arg(long)]
    pub prefix: Option<String>,
    /// How many subjects [default: 8,000 equities, 100 books, otherwise 1]
    #[arg(long)]
    pub subjects: Option<NonZeroUsize>,
    /// Bytes in a raw payload
    #[arg(long, default_value_t = 128, value_parser = clap::value_parser!(u32).range(16..))]
    pub size: u32,
    /// Decides the equities, the orders and the watchlists
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
    /// Updates of equities or orders, after which the feed starts again with its images
    #[arg(long, default_value_t = 1_000_000)]
    pub updates: usize,
    /// The recorded feed
    #[arg(long, required_if_eq("feed", "recorded"))]
    pub file: Option<PathBuf>,
    /// Sends each recorded message on this many subjects
    #[arg(long, default_value = "1")]
    pub copies: NonZeroUsize,

    /// Subscribers, each on a connection of its own
    #[arg(long, default_value_t = 1)]
    pub subs: usize,
    /// Subscribes through $SUB with these options, such as image. Messages must come unchanged
    #[arg(long)]
    pub options: Option<String>,
    /// Gives each subscriber this many subscriptions of one subject, in place of one wildcard
    #[arg(long)]
    pub watch: Option<NonZeroUsize>,
    /// How the subjects of --watch are picked
    #[arg(long, value_enum, default_value = "evenly")]
    pub pick: Pick,
    /// Adds a subscriber that stops reading for this many seconds, after the first second
    #[arg(long)]
    pub stall_secs: Option<u64>,

    /// Messages a second. Latency is then measured, from when each was due [default: flat out]
    #[arg(long)]
    pub rate: Option<NonZeroU64>,
    /// Flat out, the most messages by which the publisher leads the slowest subscriber
    #[arg(long, default_value = "16384")]
    pub window: NonZeroU64,
    /// Seconds of publishing. With --rate, all their messages are sent, late if need be
    #[arg(long, default_value_t = 5)]
    pub secs: u64,
    /// Stops sooner, after this many messages
    #[arg(long)]
    pub count: Option<u64>,
    /// Stops sooner, once this file exists
    #[arg(long)]
    pub until: Option<PathBuf>,
    /// Seconds that the server may keep a connection waiting before the run fails
    #[arg(long, default_value = "30")]
    pub patience: NonZeroU64,
    /// Afterwards, requires that $GET shows each subject's last message, marked ok
    #[arg(long)]
    pub check_cache: bool,
}

impl Options {
    pub fn prefix(&self) -> &str {
        match (&self.prefix, self.feed) {
            (Some(prefix), _) => prefix,
            (None, FeedKind::Raw) => "load",
            (None, _) => "md",
        }
    }
}
