//! The file of saved images, which is also the format of a backup.
//!
//! ```text
//! file    "TWIMAGES" | format version: u32 | block... | end block
//! block   kind: u8 | length: u32 | CRC-32 of kind, length and data: u32 | data
//! ```
//!
//! Numbers are little-endian. Kind 1 holds image records, kind 2 a pattern that was added to the
//! cache while running, and kind 0 is the end.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

const MAGIC: &[u8; 8] = b"TWIMAGES";
const VERSION: u32 = 1;
const END: u8 = 0;
const RECORDS: u8 = 1;
const PATTERN: u8 = 2;

#[derive(Debug, PartialEq, Eq)]
pub enum Block {
    Records(Vec<u8>),
    Pattern(String),
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("it is not a file of Tickwell images")]
    NotImages,
    #[error("it has format version {0}, from a newer Tickwell; this one reads version {VERSION}")]
    NewerFormat(u32),
    #[error("it is damaged or cut short at byte {0}")]
    Damaged(u64),
    #[error(transparent)]
    Io(#[from] io::Error),
}

fn checksum(kind_and_length: &[u8], data: &[u8]) -> [u8; 4] {
    let mut sum = crc32fast::Hasher::new();
    sum.update(kind_and_length);
    sum.update(data);
    sum.finalize().to_le_bytes()
}

/// Writes beside `path`, and takes its place only when finished and synced.
pub struct Writer {
    file: BufWriter<File>,
    path: PathBuf,
    draft: PathBuf,
}

impl Writer {
    pub fn create(path: &Path) -> io::Result<Self> {
        let draft = path.with_added_extension("new");
        let file =
            File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        let mut writer = Self { file: BufWriter::new(file), path: path.to_owned(), draft };
        writer.file.write_all(MAGIC)?;
        writer.file.write_all(&VERSION.to_le_bytes())?;
        Ok(writer)
    }

    pub fn write(&mut self, block: &Block) -> io::Result<()> {
        match block {
            Block::Records(records) => self.put(RECORDS, records),
            Block::Pattern(pattern) => self.put(PATTERN, pattern.as_bytes()),
        }
    }

    fn put(&mut self, kind: u8, data: &[u8]) -> io::Result<()> {
        let mut head = [kind; 5];
        let len = u32::try_from(data.len()).map_err(io::Error::other)?;
        head[1..].copy_from_slice(&len.to_le_bytes());
        [&head[..], &checksum(&head, data), data].iter().try_for_each(|b| self.file.write_all(b))
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.put(END, &[])?;
        self.file.flush()?;
        self.file.get_ref().sync_all()?;
        std::fs::rename(&self.draft, &self.path)?;
        let path = std::path::absolute(&self.path)?;
        path.parent().map_or(Ok(()), |folder| File::open(folder)?.sync_all())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        // After `finish` there is no draft.
        _ = std::fs::remove_file(&self.draft);
    }
}

pub struct Reader<R> {
    source: BufReader<R>,
    offset: u64,
}

impl<R: Read> Reader<R> {
    pub fn new(source: R) -> Result<Self, ReadError> {
        let mut reader = Self { source: BufReader::new(source), offset: 12 };
        let head = reader.take(12)?;
        let version = head.strip_prefix(MAGIC).and_then(<[u8]>::first_chunk);
        match version.map(|&version| u32::from_le_bytes(version)) {
            Some(VERSION) => Ok(reader),
            Some(newer @ 2..) => Err(ReadError::NewerFormat(newer)),
            _ => Err(ReadError::NotImages),
        }
    }

    /// Up to `len` bytes. A length that lies allocates no more than the file holds.
    fn take(&mut self, len: u32) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.source.by_ref().take(len.into()).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// The next block, or `None` after the last.
    pub fn next_block(&mut self) -> Result<Option<Block>, ReadError> {
        let damaged = ReadError::Damaged(self.offset);
        let Ok(head) = <[u8; 9]>::try_from(self.take(9)?) else { return Err(damaged) };
        let data = self.take(u32::from_le_bytes([head[1], head[2], head[3], head[4]]))?;
        self.offset += 9 + data.len() as u64;
        match head[0] {
            _ if checksum(&head[..5], &data) != head[5..] => Err(damaged),
            END => Ok(None),
            RECORDS => Ok(Some(Block::Records(data))),
            PATTERN => Ok(Some(Block::Pattern(String::from_utf8(data).or(Err(damaged))?))),
            _ => Err(damaged),
        }
    }
}

#[cfg(any(test, fuzzing))]
pub fn fuzz(bytes: &[u8]) -> Result<Vec<Block>, ReadError> {
    let mut reader = Reader::new(bytes)?;
    std::iter::from_fn(|| reader.next_block().transpose()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_changed_or_missing_byte_is_noticed() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("images");
        let blocks = vec![Block::Pattern("NYSE.>".into()), Block::Records(vec![7; 40])];
        let mut writer = Writer::create(&path).unwrap();
        blocks.iter().for_each(|block| writer.write(block).unwrap());
        assert!(!path.exists());
        writer.finish().unwrap();
        let file = std::fs::read(path).unwrap();
        assert_eq!(fuzz(&file).unwrap(), blocks);
        for at in 0..file.len() {
            let mut changed = file.clone();
            changed[at] ^= 0x10;
            assert!(fuzz(&changed).is_err() && fuzz(&file[..at]).is_err(), "byte {at}");
        }
    }
}
