//! The catalog's two files.
//!
//! ```text
//! file     "TKWLDURA" | version u32 | block... | spare room
//! block    size u32 | CRC-32 u32 | JSON of that size
//! ```
//!
//! The first block is the whole catalog, and each later one holds changes to it. A block's checksum
//! starts from that of the block before, so what is left of an earlier chain is never read.
//!
//! The copies are overwritten in place, one after the other. So a crash or damage spoils at most
//! one, and saving needs no free space: subscribers can drain a full disk.

use std::io;

use bytes::{Buf, BufMut};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::catalog::{Catalog, Changes};
use super::folder::{File, Folder};
use super::record;
use super::types::{OpenError, VERSION};

pub const NAMES: [&str; 2] = ["durables.a", "durables.b"];
const MAGIC: &[u8; 8] = b"TKWLDURA";

fn checksum(before: u32, json: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(before);
    hasher.update(json);
    hasher.finalize()
}

/// Adds a block, and moves `chain` on to its checksum.
fn put_block(out: &mut Vec<u8>, chain: &mut u32, content: &impl Serialize) -> io::Result<()> {
    let json = serde_json::to_vec(content)?;
    *chain = checksum(*chain, &json);
    out.put_u32_le(json.len() as u32);
    out.put_u32_le(*chain);
    out.put_slice(&json);
    Ok(())
}

fn take_block<T: DeserializeOwned>(rest: &mut &[u8], chain: &mut u32) -> Option<T> {
    let size = rest.try_get_u32_le().ok()?;
    let expected = rest.try_get_u32_le().ok()?;
    let json = rest.split_off(..size as usize)?;
    *chain = checksum(*chain, json);
    (*chain == expected).then(|| serde_json::from_slice(json).ok())?
}

/// A file's start, and its checksum.
pub fn encode(generation: u64, catalog: &Catalog) -> io::Result<(Vec<u8>, u32)> {
    let mut bytes = Vec::new();
    let mut chain = 0;
    record::put_header(&mut bytes, MAGIC);
    put_block(&mut bytes, &mut chain, &(generation, catalog))?;
    Ok((bytes, chain))
}

pub fn decode(bytes: &[u8]) -> Option<(u64, Catalog)> {
    record::version(bytes, MAGIC).filter(|version| (1..=VERSION).contains(version))?;
    let mut rest = &bytes[record::HEADER_SIZE..];
    let mut chain = 0;
    let (mut generation, mut catalog): (u64, Catalog) = take_block(&mut rest, &mut chain)?;
    while let Some((later, changes)) = take_block(&mut rest, &mut chain) {
        generation = later;
        catalog.apply(changes);
    }
    Some((generation, catalog))
}

/// Where the next block goes in both copies.
struct End {
    offset: u64,
    chain: u32,
    /// The size of the smaller copy.
    limit: u64,
}

/// The two copies. They stay open, so that saving needs no free file descriptor either.
#[derive(Default)]
pub struct Copies {
    files: [Option<Box<dyn File>>; 2],
    generation: u64,
    /// The copy to write first: the other is known to be whole.
    first: usize,
    is_behind: bool,
    /// `None` unless the copies are known to be alike.
    end: Option<End>,
}

impl Copies {
    /// Reads the newest whole copy. There is none in a folder that has never had a durable.
    pub fn load(
        folder: &dyn Folder,
        has_segments: bool,
    ) -> Result<(Self, Option<Catalog>), OpenError> {
        let mut copies = Self::default();
        let mut found = [None, None];
        let mut known_formats = Ok(());
        for (index, name) in NAMES.into_iter().enumerate() {
            let (file, bytes) = match read(folder, name) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                other => other.map_err(|error| OpenError::Io(folder.path(name), error))?,
            };
            let version = record::version(&bytes, MAGIC);
            known_formats = known_formats.and(OpenError::unless_known(version, folder.path(name)));
            found[index] = decode(&bytes);
            if found[index].is_none() {
                tracing::warn!(file = ?folder.path(name), "a copy of the durables' list is torn or damaged");
            }
            copies.files[index] = Some(file);
        }
        let generations = found.each_ref().map(|copy| copy.as_ref().map(|copy| copy.0));
        let newest = usize::from(generations[1] > generations[0]);
        let Some((generation, catalog)) = found[newest].take() else {
            // A newer release writes both copies before it relies on either. So beside a whole
            // copy, an unknown version is only damage.
            known_formats?;
            // The second copy is made only once the first is whole.
            if has_segments || copies.files[1].is_some() {
                return Err(OpenError::NoCatalog(NAMES.map(|name| folder.path(name))));
            }
            return Ok((copies, None));
        };
        let is_behind = generations[0] != generations[1];
        Ok((Self { generation, first: 1 - newest, is_behind, ..copies }, Some(catalog)))
    }

    /// Whether one copy was found older than the other, or unreadable.
    pub fn is_behind(&self) -> bool {
        self.is_behind
    }

    /// Saves `changes` in the spare room. Returns false if the whole catalog must be saved instead.
    pub fn append(&mut self, changes: &Changes) -> io::Result<bool> {
        let Some(mut end) = self.end.take() else { return Ok(false) };
        self.generation += 1;
        let mut block = Vec::new();
        put_block(&mut block, &mut end.chain, &(self.generation, changes))?;
        if end.offset + block.len() as u64 > end.limit {
            return Ok(false);
        }
        for _ in NAMES {
            let Some(file) = &self.files[self.first] else { return Ok(false) };
            file.write(&block, end.offset)?;
            file.sync()?;
            self.first = 1 - self.first;
        }
        end.offset += block.len() as u64;
        self.end = Some(end);
        Ok(true)
    }

    /// With `keep_spare`, a copy that is running out of room is enlarged ahead of need.
    pub fn save(
        &mut self,
        folder: &dyn Folder,
        catalog: &Catalog,
        keep_spare: bool,
    ) -> io::Result<()> {
        self.generation += 1;
        self.end = None;
        let (mut bytes, chain) = encode(self.generation, catalog)?;
        let size = bytes.len();
        let mut limit = u64::MAX;
        for _ in NAMES {
            let file = match &mut self.files[self.first] {
                Some(file) => file,
                missing => {
                    let file = folder.create(NAMES[self.first])?;
                    folder.sync()?;
                    missing.insert(file)
                }
            };
            let room = file.size()?;
            let is_tight = keep_spare && room < (size + size / 2) as u64;
            bytes.resize(if is_tight { (size * 2).next_multiple_of(4096) } else { size }, 0);
            file.write(&bytes, 0)?;
            file.sync()?;
            limit = limit.min(room.max(bytes.len() as u64));
            self.first = 1 - self.first;
        }
        self.end = Some(End { offset: size as u64, chain, limit });
        Ok(())
    }
}

fn read(folder: &dyn Folder, name: &str) -> io::Result<(Box<dyn File>, Vec<u8>)> {
    let file = folder.open(name)?;
    // A killed process may have left writes that the disk does not have yet.
    file.sync()?;
    let mut bytes = vec![0; file.size()? as usize];
    file.read(&mut bytes, 0)?;
    Ok((file, bytes))
}
