//! The durables and their acknowledgements, on disk.
//!
//! ```text
//! "TKWLDURA" | version u32 | size u32 | CRC-32 u32 | JSON of that size | spare room
//! ```
//!
//! Two copies are overwritten in place, one after the other. So a crash or damage spoils at most
//! one, and saving needs no free space: subscribers can drain a full disk.

use std::collections::BTreeMap;
use std::io;

use bytes::{Buf, BufMut};
use serde::{Deserialize, Serialize};

use super::acks::Acks;
use super::folder::{File, Folder};
use super::{DurableId, OpenError, Position, VERSION, record};

pub const NAMES: [&str; 2] = ["durables.a", "durables.b"];
const MAGIC: &[u8; 8] = b"TKWLDURA";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Catalog {
    pub salt: u32,
    pub next_id: u64,
    /// The last synced message. Every entry's `stored` counts the messages up to it.
    pub position: Position,
    pub durables: BTreeMap<DurableId, Entry>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Entry {
    pub name: String,
    pub owner: String,
    pub pattern: String,
    /// How many messages were ever synced for it, which is the number of its next one.
    pub stored: u64,
    /// No message from this number on has been sent.
    pub sent: u64,
    pub acks: Acks,
}

impl Catalog {
    /// As much of this as fits the room of `saved`: no new durable and no new run of
    /// acknowledgements. The only cost of leaving those out is flagged repeats after a crash.
    pub fn within(mut self, saved: &Self) -> Self {
        self.durables.retain(|id, entry| {
            let Some(before) = saved.durables.get(id) else { return false };
            let floor = entry.acks.next_missing(0);
            entry.acks = before.acks.clone();
            entry.acks.insert(0..floor);
            true
        });
        self
    }
}

pub fn encode(generation: u64, catalog: &Catalog) -> io::Result<Vec<u8>> {
    let json = serde_json::to_vec(&(generation, catalog))?;
    let mut bytes = Vec::new();
    record::put_header(&mut bytes, MAGIC);
    bytes.put_u32_le(json.len() as u32);
    bytes.put_u32_le(crc32fast::hash(&json));
    bytes.put_slice(&json);
    Ok(bytes)
}

pub fn decode(bytes: &[u8]) -> Option<(u64, Catalog)> {
    record::version(bytes, MAGIC).filter(|&version| version == VERSION)?;
    let mut rest = &bytes[record::HEADER_SIZE..];
    let (size, checksum) = (rest.try_get_u32_le().ok()?, rest.try_get_u32_le().ok()?);
    let json = rest.get(..size as usize).filter(|json| crc32fast::hash(json) == checksum)?;
    serde_json::from_slice(json).ok()
}

/// The two copies. They stay open, so that saving needs no free file descriptor either.
#[derive(Default)]
pub struct Copies {
    files: [Option<Box<dyn File>>; 2],
    generation: u64,
    /// The copy to write first: the other is known to be whole.
    first: usize,
    is_behind: bool,
}

impl Copies {
    /// Reads the newest whole copy. There is none in a folder that has never had a durable.
    pub fn load(
        folder: &dyn Folder,
        has_segments: bool,
    ) -> Result<(Self, Option<Catalog>), OpenError> {
        let mut copies = Self::default();
        let mut found = [None, None];
        for (index, name) in NAMES.into_iter().enumerate() {
            let (file, bytes) = match read(folder, name) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                other => other.map_err(|error| OpenError::Io(folder.path(name), error))?,
            };
            OpenError::unless_known(record::version(&bytes, MAGIC), folder.path(name))?;
            found[index] = decode(&bytes);
            if found[index].is_none() {
                tracing::warn!(file = ?folder.path(name), "a copy of the durables' list is torn or damaged");
            }
            copies.files[index] = Some(file);
        }
        let generations = found.each_ref().map(|copy| copy.as_ref().map(|copy| copy.0));
        let newest = usize::from(generations[1] > generations[0]);
        let Some((generation, catalog)) = found[newest].take() else {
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

    /// With `keep_spare`, a copy that is running out of room is enlarged ahead of need.
    pub fn save(
        &mut self,
        folder: &dyn Folder,
        catalog: &Catalog,
        keep_spare: bool,
    ) -> io::Result<()> {
        self.generation += 1;
        let mut bytes = encode(self.generation, catalog)?;
        let size = bytes.len();
        for _ in NAMES {
            let file = match &mut self.files[self.first] {
                Some(file) => file,
                missing => {
                    let file = folder.create(NAMES[self.first])?;
                    folder.sync()?;
                    missing.insert(file)
                }
            };
            let is_tight = keep_spare && file.size()? < (size + size / 2) as u64;
            bytes.resize(if is_tight { (size * 2).next_multiple_of(4096) } else { size }, 0);
            file.write(&bytes, 0)?;
            file.sync()?;
            self.first = 1 - self.first;
        }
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
