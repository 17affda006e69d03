//! One file of a history. It begins with a checkpoint of every image, so it needs no earlier one.
//!
//! ```text
//! FIRST-START.history   head | blocks | buckets | directory | table | summary | trailer
//! ```
//!
//! The head and the summary are JSON, and the trailer is the summary's offset. A file that lacks
//! what follows its blocks is read from its start, as far as it is sound.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

use super::block::Block;
use super::entry;
use super::frame::{self, FrameFile, Frames, Kind, ReadError};
use super::index::{self, Index, Listing, Name, Place};
use crate::clock::Micros;

const EXTENSION: &str = ".history";
const TRAILER_LEN: u64 = frame::HEAD_LEN as u64 + 8;

/// The settings that decided what the recorded messages did to their images.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rules {
    pub reads_fields: bool,
    pub merge_submessages: bool,
    pub price_decimals: u8,
}

/// How far a history goes: it has every entry below `number`, which is every change before `time`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct End {
    pub number: u64,
    pub time: Micros,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Head {
    pub rules: Rules,
    /// The end of the segment before. If that was cut off, its own file may not say.
    pub previous: End,
}

#[derive(Serialize, Deserialize)]
struct Summary {
    whole: Option<Micros>,
    end: End,
    directory: u64,
    table: u64,
}

#[derive(Clone)]
pub enum Indexed {
    InMemory(Arc<RwLock<Index>>),
    InFile { directory: u64, table: u64 },
}

/// What is known of a segment without reading it.
#[derive(Clone)]
pub struct Segment {
    pub path: PathBuf,
    /// The number of its first entry, and a time that none is before.
    pub first: u64,
    pub start: Micros,
    pub head: Head,
    /// From this time on, every image can be found from this segment alone.
    pub whole: Option<Micros>,
    pub end: End,
    pub bytes: u64,
    pub index: Indexed,
}

impl Segment {
    pub fn empty(folder: &Path, first: u64, start: Micros, head: Head) -> Self {
        Self {
            path: folder.join(format!("{first:020}-{start}{EXTENSION}")),
            first,
            start,
            head,
            whole: None,
            end: End { number: first, time: start },
            bytes: 0,
            index: Indexed::InMemory(Arc::default()),
        }
    }

    /// `None` if `name` is not a segment's. A damaged one ends where the damage starts.
    pub fn open(folder: &Path, name: &str) -> Option<Result<Self, ReadError>> {
        let (first, start) = name.strip_suffix(EXTENSION)?.split_once('-')?;
        let first = first.parse().ok().filter(|&first| first < 1 << 62)?;
        let start = start.parse().ok().filter(|&start| start < 1 << 62)?;
        let mut segment = Self::empty(folder, first, start, Head::default());
        segment.path = folder.join(name);
        Some(match segment.load() {
            Ok(()) | Err(ReadError::Damaged) => Ok(segment),
            Err(error) => Err(error),
        })
    }

    pub fn file(&self) -> std::io::Result<FrameFile> {
        FrameFile::open(&self.path, self.first)
    }

    fn load(&mut self) -> Result<(), ReadError> {
        let file = self.file()?;
        self.bytes = file.len;
        file.check_preamble()?;
        let head = file.read(Kind::Head, frame::PREAMBLE_LEN)?;
        self.head = serde_json::from_slice(&head).or(Err(ReadError::Damaged))?;
        match read_summary(&file) {
            Ok(Summary { whole, end, directory, table }) => {
                self.whole = whole;
                self.end = end;
                self.index = Indexed::InFile { directory, table };
                Ok(())
            }
            Err(ReadError::Damaged) => {
                self.scan(&file, frame::PREAMBLE_LEN + (frame::HEAD_LEN + head.len()) as u64)
            }
            Err(error) => Err(error),
        }
    }

    /// Makes the index from the blocks. It ends with `Damaged`, at the first that is not there.
    fn scan(&mut self, file: &FrameFile, mut offset: u64) -> Result<(), ReadError> {
        let shared = Arc::<RwLock<Index>>::default();
        self.index = Indexed::InMemory(shared.clone());
        let mut index = shared.write();
        let mut names = Vec::new();
        loop {
            let body = file.read(Kind::Block, offset)?;
            let block = Block::read(&body).filter(|block| block.extent.first == self.end.number);
            let block = block.ok_or(ReadError::Damaged)?;
            names.extend(block.new_subjects().map(Name::from_slice));
            let mut whole = self.whole;
            let name_of = |id: u32| names.get(id as usize).map(|name| &name[..]);
            let read = block.for_each(name_of, |entry| {
                index.note(&entry);
                if entry.kind == entry::Kind::Whole {
                    whole = Some(entry.time);
                }
            });
            read.ok_or(ReadError::Damaged)?;
            index.due.clear();
            index.table.push(Place { offset, extent: block.extent });
            self.whole = whole;
            let time = block.extent.last_time.max(whole.map_or(0, |whole| whole.saturating_add(1)));
            self.end = End { number: block.extent.end, time };
            offset += (frame::HEAD_LEN + body.len()) as u64;
        }
    }

    /// Adds the frames that follow the blocks, and returns where the index then is.
    pub fn put_ending(&self, index: &Index, frames: &mut Frames) -> Indexed {
        let (directory, table) = index.write(frames);
        let summary = Summary { whole: self.whole, end: self.end, directory, table };
        let offset = frames.add_json(Kind::Summary, &summary);
        frames.add(Kind::Trailer, |out| out.extend(offset.to_le_bytes()));
        Indexed::InFile { directory, table }
    }

    pub fn table(&self) -> Result<Vec<Place>, ReadError> {
        let mut table = match &self.index {
            Indexed::InMemory(index) => index.read().table.clone(),
            Indexed::InFile { table, .. } => {
                let bytes = self.file()?.read(Kind::Table, *table)?;
                index::read_table(&bytes).ok_or(ReadError::Damaged)?
            }
        };
        // The writer may have gone on since this description was made.
        table.retain(|place| place.extent.end <= self.end.number);
        Ok(table)
    }

    /// Visits the listing of `only` that subject, or else of every one.
    pub fn listings(
        &self,
        only: Option<&[u8]>,
        mut visit: impl FnMut(Listing<'_>),
    ) -> Result<(), ReadError> {
        let directory = match (&self.index, only) {
            (Indexed::InFile { directory, .. }, _) => *directory,
            (Indexed::InMemory(index), Some(name)) => {
                index.read().listing(name).into_iter().for_each(visit);
                return Ok(());
            }
            (Indexed::InMemory(index), None) => {
                index.read().listings().for_each(visit);
                return Ok(());
            }
        };
        let file = self.file()?;
        let directory = file.read(Kind::Directory, directory)?;
        let mut offsets = directory.as_chunks().0;
        if let Some(name) = only.filter(|_| !offsets.is_empty()) {
            offsets = std::slice::from_ref(&offsets[index::bucket_of(name, offsets.len())]);
        }
        for &offset in offsets {
            let bucket = file.read(Kind::Bucket, u64::from_le_bytes(offset))?;
            let mut rest = &bucket[..];
            while !rest.is_empty() {
                let listing = Listing::take(&mut rest).ok_or(ReadError::Damaged)?;
                if only.is_none_or(|name| name == listing.name) {
                    visit(listing);
                }
            }
        }
        Ok(())
    }

    pub fn block(&self, place: &Place) -> Result<Block, ReadError> {
        let body = self.file()?.read(Kind::Block, place.offset)?;
        Block::read(&body).filter(|block| block.extent == place.extent).ok_or(ReadError::Damaged)
    }
}

fn read_summary(file: &FrameFile) -> Result<Summary, ReadError> {
    let trailer = file.read(Kind::Trailer, file.len.saturating_sub(TRAILER_LEN))?;
    let offset = trailer.try_into().or(Err(ReadError::Damaged))?;
    file.read_json(Kind::Summary, u64::from_le_bytes(offset))
}
