//! A queue: chunks of records in order, each in memory or on disk.
//!
//! Spilling moves chunks from the back to disk, and reading ahead brings those near the front back.
//! The queue only says which; the spill thread does the work and reports back by chunk id, by
//! which time the chunk may have been read or dropped.

use std::collections::VecDeque;

use bytes::{Buf, Bytes};

use crate::broker::record::{Kind, Record, Tag};
use crate::short;
use crate::store::spill::Block;

#[derive(Clone, Debug)]
pub enum Body {
    /// `tag` holds until a tag record in `bytes` changes it.
    Memory { tag: Tag, bytes: Bytes },
    /// Starts with a tag record.
    Disk(Block),
}

#[derive(Debug)]
pub struct Chunk {
    pub id: u64,
    pub body: Body,
    pub counts: Counts,
    /// Messages dropped just ahead of this chunk; zero if only events were.
    lost_before: Option<u64>,
    /// Holds persistent messages, so it is never dropped to make room.
    pinned: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub messages: u64,
    /// The sum of the chunk's loss records, which must be told even if it is dropped itself.
    pub lost: u64,
}

impl Chunk {
    fn len(&self) -> usize {
        match &self.body {
            Body::Memory { bytes, .. } => bytes.len(),
            Body::Disk(block) => block.len(),
        }
    }

    fn in_memory(&self) -> bool {
        matches!(self.body, Body::Memory { .. })
    }
}

/// The last chunk, while records are added to it.
#[derive(Debug)]
struct Open {
    first_tag: Tag,
    last_tag: Tag,
    bytes: Vec<u8>,
    counts: Counts,
    pinned: bool,
}

/// What a reader finds next.
pub enum Front {
    Empty,
    OnDisk,
    /// To be followed by [`Queue::take_loss`].
    Lost,
    /// To be followed by [`Queue::consume`].
    Records(Tag, Bytes),
}

#[derive(Debug)]
pub struct Queue {
    chunks: VecDeque<Chunk>,
    open: Option<Open>,
    chunk_size: usize,
    next_id: u64,
    /// Chunks with smaller ids are all pinned.
    droppable_from: u64,
    last_read: Option<u64>,
    /// Messages dropped after the last record.
    lost_at_end: Option<u64>,
    pub in_memory: u64,
    pub on_disk: u64,
    pub messages: u64,
    /// The length of the last chunk that a reader found alone, which the next is likely to have too.
    usual_len: usize,
}

impl Queue {
    pub fn new(chunk_size: usize) -> Self {
        Self {
            chunks: VecDeque::new(),
            open: None,
            chunk_size,
            next_id: 0,
            droppable_from: 0,
            last_read: None,
            lost_at_end: None,
            in_memory: 0,
            on_disk: 0,
            messages: 0,
            usual_len: 0,
        }
    }

    /// Whether it has nothing for a reader, not even a loss.
    #[inline]
    pub fn is_clear(&self) -> bool {
        self.bytes() == 0 && self.lost_at_end.is_none()
    }

    /// Bytes of memory that its records take, with the room that more would go into.
    #[inline]
    pub fn allocated(&self) -> u64 {
        let spare = self.open.as_ref().map_or(0, |open| open.bytes.capacity() - open.bytes.len());
        self.in_memory + spare as u64
    }

    /// Bytes of memory that its list of chunks takes.
    #[inline]
    pub fn index_bytes(&self) -> u64 {
        (self.chunks.len() * size_of::<Chunk>() * 3 / 2) as u64
    }

    /// The id of the chunk that the last record was copied into.
    #[inline]
    pub fn open_chunk(&self) -> u64 {
        self.next_id
    }

    #[inline]
    pub fn bytes(&self) -> u64 {
        self.in_memory + self.on_disk
    }

    /// Adds a record, for the plain subscription `tag` if that is not empty.
    #[inline]
    pub fn push(&mut self, tag: &[u8], record: Record<'_>, pinned: bool) {
        let messages = record.kind.is_message().into();
        self.append(tag, pinned, record.message.record_len(), messages, |out| record.put(out));
    }

    /// Adds a record behind the bytes of an address record. They stay in one chunk.
    #[inline(always)]
    pub fn push_addressed<const N: usize>(
        &mut self,
        address: &[u8; N],
        record: Record<'_>,
        pinned: bool,
    ) {
        let messages = record.kind.is_message().into();
        self.append(&[], pinned, N + record.message.record_len(), messages, |out| {
            out.extend_from_slice(address);
            record.put(out);
        });
    }

    /// Copies in a run of `messages` records.
    pub fn push_run(&mut self, tag: &[u8], run: &[u8], messages: u64) {
        self.append(tag, false, run.len(), messages, |out| out.extend_from_slice(run));
    }

    /// Adds a run without copying it.
    pub fn push_shared(&mut self, tag: &[u8], run: Bytes, messages: u64) {
        self.seal();
        self.in_memory += run.len() as u64;
        self.messages += messages;
        let body = Body::Memory { tag: Tag::from_slice(tag), bytes: run };
        let counts = Counts { messages, lost: 0 };
        let lost_before = self.lost_at_end.take();
        self.chunks.push_back(Chunk { id: self.next_id, body, counts, lost_before, pinned: false });
        self.next_id += 1;
    }

    #[inline(always)]
    fn append(
        &mut self,
        tag: &[u8],
        pinned: bool,
        len: usize,
        messages: u64,
        write: impl FnOnce(&mut Vec<u8>),
    ) {
        let fits = |open: &Open| open.pinned == pinned && open.bytes.len() + len <= self.chunk_size;
        if !self.open.as_ref().is_some_and(fits) {
            self.seal();
        }
        let open = self.open.get_or_insert_with(|| Open {
            first_tag: Tag::from_slice(tag),
            last_tag: Tag::from_slice(tag),
            bytes: Vec::with_capacity(std::mem::take(&mut self.usual_len).max(len + 32)),
            counts: Counts::default(),
            pinned,
        });
        let start = open.bytes.len();
        if let Some(lost) = self.lost_at_end.take() {
            Record::marker(Kind::Loss, &lost.to_le_bytes()).put(&mut open.bytes);
            open.counts.lost += lost;
        }
        if !short::equal(&open.last_tag, tag) {
            Record::marker(Kind::Tag, tag).put(&mut open.bytes);
            open.last_tag = Tag::from_slice(tag);
        }
        write(&mut open.bytes);
        open.counts.messages += messages;
        self.messages += messages;
        self.in_memory += (open.bytes.len() - start) as u64;
    }

    /// Closes the last chunk.
    fn seal(&mut self) {
        if let Some(Open { first_tag, mut bytes, counts, pinned, .. }) = self.open.take() {
            // Memory is counted by length, so a chunk that will wait must not hold much more.
            if !self.chunks.is_empty() {
                bytes.shrink_to_fit();
            }
            let body = Body::Memory { tag: first_tag, bytes: bytes.into() };
            if self.chunks.capacity() == 0 {
                self.chunks.reserve_exact(2);
            }
            self.chunks.push_back(Chunk {
                id: self.next_id,
                body,
                counts,
                lost_before: None,
                pinned,
            });
            self.next_id += 1;
        }
    }

    /// Every chunk with a smaller id has been read or dropped.
    pub fn first_chunk(&self) -> u64 {
        self.chunks.front().map_or(self.next_id, |chunk| chunk.id)
    }

    /// Notes that messages were turned away at the end.
    pub fn note_loss(&mut self, messages: u64) {
        *self.lost_at_end.get_or_insert(0) += messages;
    }

    pub fn front(&mut self) -> Front {
        if self.chunks.is_empty() {
            if let Some(open) = &self.open {
                self.usual_len = open.bytes.len().next_power_of_two().min(self.chunk_size);
            }
            self.seal();
        }
        if self.loss_in_front().is_some() {
            return Front::Lost;
        }
        match self.chunks.front().map(|chunk| &chunk.body) {
            None => Front::Empty,
            Some(Body::Disk(_)) => Front::OnDisk,
            Some(Body::Memory { tag, bytes }) => Front::Records(tag.clone(), bytes.clone()),
        }
    }

    fn loss_in_front(&mut self) -> &mut Option<u64> {
        self.chunks.front_mut().map_or(&mut self.lost_at_end, |chunk| &mut chunk.lost_before)
    }

    /// The number of messages that were dropped at the front.
    pub fn take_loss(&mut self) -> u64 {
        self.loss_in_front().take().unwrap_or(0)
    }

    /// Removes `len` bytes from the front chunk, after which `tag_after` holds.
    pub fn consume(&mut self, len: usize, read: Counts, tag_after: Tag) {
        let Some(Chunk { body: Body::Memory { tag, bytes }, counts, .. }) = self.chunks.front_mut()
        else {
            return;
        };
        bytes.advance(len);
        *tag = tag_after;
        (counts.messages, counts.lost) = (counts.messages - read.messages, counts.lost - read.lost);
        self.in_memory -= len as u64;
        self.messages -= read.messages;
        if bytes.is_empty() {
            self.chunks.pop_front();
            if self.chunks.is_empty() {
                self.chunks.shrink_to(16);
            }
        }
    }

    fn index_of(&self, id: u64) -> Result<usize, usize> {
        self.chunks.binary_search_by_key(&id, |chunk| chunk.id)
    }

    /// The oldest chunk that may be dropped to make room.
    pub fn oldest_droppable(&mut self) -> Option<u64> {
        if self.chunks.back().is_none_or(|last| last.id < self.droppable_from || last.pinned) {
            self.seal();
        }
        let start = self.index_of(self.droppable_from).unwrap_or_else(|next| next);
        let found = self.chunks.range(start..).find(|chunk| !chunk.pinned).map(|chunk| chunk.id);
        self.droppable_from = found.unwrap_or(self.next_id);
        found
    }

    pub fn oldest_on_disk(&self) -> Option<u64> {
        self.chunks.iter().find(|chunk| !chunk.in_memory()).map(|chunk| chunk.id)
    }

    /// Drops a chunk, and leaves its count at its place.
    pub fn drop_chunk(&mut self, id: u64) -> Option<Chunk> {
        let index = self.index_of(id).ok()?;
        if index + 1 == self.chunks.len() {
            self.seal();
        }
        let chunk = self.chunks.remove(index)?;
        *if chunk.in_memory() { &mut self.in_memory } else { &mut self.on_disk } -=
            chunk.len() as u64;
        self.messages -= chunk.counts.messages;
        let next = self.chunks.get_mut(index).map_or(&mut self.lost_at_end, |c| &mut c.lost_before);
        *next.get_or_insert(0) +=
            chunk.lost_before.unwrap_or(0) + chunk.counts.messages + chunk.counts.lost;
        Some(chunk)
    }

    /// The chunks to write, oldest first, so that at most `allowance` bytes stay in memory.
    pub fn due_for_disk(&mut self, allowance: u64) -> Vec<(u64, Body)> {
        if self.in_memory <= allowance && self.on_disk == 0 {
            return Vec::new();
        }
        self.seal();
        let mut kept = self.in_memory;
        let mut chosen = Vec::new();
        // Once something is on disk, all behind it follows, which leaves memory to the front.
        let tail = self.chunks.iter().rev().take_while(|chunk| chunk.in_memory());
        let head_len = self.chunks.iter().take_while(|chunk| chunk.in_memory()).count();
        let head = self.chunks.range(..head_len).rev();
        let tail = tail.take(self.chunks.len() - head_len).map(|chunk| (chunk, true));
        for (chunk, always) in tail.chain(head.map(|chunk| (chunk, false))) {
            if !always && kept <= allowance {
                break;
            }
            kept -= chunk.len() as u64;
            chosen.push((chunk.id, chunk.body.clone()));
        }
        chosen.reverse();
        chosen
    }

    /// Takes a written chunk out of memory, unless it has been read from since it had `len` bytes.
    /// Returns the number of its messages.
    pub fn written(&mut self, id: u64, len: usize, block: Block) -> Option<u64> {
        let index = self.index_of(id).ok().filter(|&index| self.chunks[index].len() == len)?;
        self.in_memory -= len as u64;
        self.on_disk += block.len() as u64;
        let Chunk { counts, lost_before, pinned, .. } = self.chunks[index];
        // A slow trickle makes small blocks. Joining them keeps the list short.
        if let Some(previous) = index.checked_sub(1).map(|index| &mut self.chunks[index])
            && (lost_before, pinned) == (None, previous.pinned)
            && let Body::Disk(earlier) = &mut previous.body
            && earlier.len() + block.len() <= self.chunk_size
            && earlier.absorb(&block)
        {
            previous.counts.messages += counts.messages;
            previous.counts.lost += counts.lost;
            self.chunks.remove(index);
        } else {
            self.chunks[index].body = Body::Disk(block);
        }
        Some(counts.messages)
    }

    /// The first chunk on disk, if fewer than `wanted` bytes are in memory ahead of it.
    pub fn to_read(&self, wanted: u64) -> Option<(u64, Block)> {
        let mut ahead = 0;
        for chunk in self.chunks.iter().filter(|_| self.on_disk > 0) {
            match &chunk.body {
                Body::Disk(block) => return Some((chunk.id, block.clone())),
                Body::Memory { bytes, .. } => ahead += bytes.len() as u64,
            }
            if ahead >= wanted {
                break;
            }
        }
        None
    }

    /// Lets the chunks that came back from disk be written again.
    pub fn forget_reads(&mut self) {
        self.last_read = None;
    }

    /// The size of the front chunk if it has just come back from disk. However small the buffer
    /// is, it must stay until the reader has had a chance to take it.
    pub fn read_back_in_front(&self) -> u64 {
        let front = self.chunks.front().filter(|c| c.in_memory() && Some(c.id) <= self.last_read);
        front.map_or(0, |chunk| chunk.len() as u64)
    }

    pub fn was_read(&mut self, id: u64, bytes: Bytes) {
        if let Ok(index) = self.index_of(id) {
            self.last_read = Some(id);
            self.on_disk -= bytes.len() as u64;
            self.in_memory += bytes.len() as u64;
            self.chunks[index].body = Body::Memory { tag: Tag::default(), bytes };
        }
    }
}
