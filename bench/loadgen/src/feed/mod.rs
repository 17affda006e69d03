//! The traffic. A feed has no end, and any of its messages can be had again by its number.

mod equities;
mod in_turn;
mod market;
mod orders;
mod recorded;
mod tape;

use std::num::NonZeroUsize;

use anyhow::{Context, Result};

pub use self::in_turn::InTurn;
use crate::options::{FeedKind, Options};

pub struct Message<'a> {
    /// An index into the feed's subjects.
    pub subject: usize,
    pub payload: &'a [u8],
}

pub trait Feed: Sync {
    fn subjects(&self) -> &[String];

    /// The message with this number, from 0. It may be built in `scratch`.
    fn message<'a>(&'a self, number: u64, scratch: &'a mut Vec<u8>) -> Message<'a>;

    /// The number of a subject's first message.
    fn first_on(&self, subject: usize) -> u64;

    /// The number of the next message that has the same subject as this one.
    fn next_on_subject(&self, number: u64) -> u64;
}

pub fn open(options: &Options) -> Result<Box<dyn Feed>> {
    let prefix = options.prefix();
    let subjects = |default| options.subjects.map_or(default, NonZeroUsize::get);
    let Options { seed, updates, .. } = *options;
    Ok(match options.feed {
        FeedKind::Raw => Box::new(InTurn::raw(prefix, subjects(1), options.size as usize)),
        FeedKind::Quotes => Box::new(InTurn::quotes(prefix, subjects(1))),
        FeedKind::Equities => Box::new(equities::record(prefix, subjects(8000), updates, seed)),
        FeedKind::Orders => Box::new(orders::record(prefix, subjects(100), updates, seed)),
        FeedKind::Recorded => {
            let file = options.file.as_ref().context("--file is missing")?;
            let tape = recorded::read(file, prefix, options.copies.get());
            Box::new(tape.with_context(|| format!("cannot read {}", file.display()))?)
        }
    })
}
