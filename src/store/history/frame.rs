//! The checksummed parts that a history's files are made of.
//!
//! ```text
//! file    "TWHISTORY\r\n\0" | version: u32 | CRC-32 of those: u32 | frames
//! frame   length of the body: u32 | CRC-32: u32 | kind: u8 | body
//! ```
//!
//! A frame's checksum also covers its offset and its segment's first number, so that a frame in
//! the wrong place is damage too.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

const MAGIC: &[u8; 12] = b"TWHISTORY\r\n\0";
const VERSION: u32 = 1;
pub const PREAMBLE_LEN: u64 = 20;
pub const HEAD_LEN: usize = 9;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Head = 1,
    Block = 2,
    Bucket = 3,
    Directory = 4,
    Table = 5,
    Summary = 6,
    Trailer = 7,
    Progress = 8,
    Missed = 9,
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("it is damaged")]
    Damaged,
    #[error("it has format {0}, from a newer version of Tickwell")]
    NewerFormat(u32),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub fn preamble() -> Vec<u8> {
    let mut bytes = [&MAGIC[..], &VERSION.to_le_bytes()].concat();
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes
}

/// Frames that are to be written at `offset` of one file.
pub struct Frames {
    salt: u64,
    pub offset: u64,
    pub bytes: Vec<u8>,
}

impl Frames {
    /// For the start of a file.
    pub fn new(salt: u64) -> Self {
        Self { salt, offset: 0, bytes: preamble() }
    }

    /// Adds the frame whose body `fill` appends, and returns its offset.
    pub fn add(&mut self, kind: Kind, fill: impl FnOnce(&mut Vec<u8>)) -> u64 {
        let start = self.bytes.len();
        let offset = self.offset + start as u64;
        self.bytes.extend_from_slice(&[0; HEAD_LEN - 1]);
        self.bytes.push(kind as u8);
        fill(&mut self.bytes);
        let (head, checked) = self.bytes[start..].split_at_mut(HEAD_LEN - 1);
        head[..4].copy_from_slice(&(checked.len() as u32 - 1).to_le_bytes());
        head[4..].copy_from_slice(&checksum(self.salt, offset, kind, &checked[1..]).to_le_bytes());
        offset
    }

    pub fn add_json(&mut self, kind: Kind, value: &impl serde::Serialize) -> u64 {
        self.add(kind, |out| serde_json::to_writer(out, value).expect("it is plain data"))
    }

    /// Writes the frames so far. Those that are added next follow them.
    pub fn write_to(&mut self, file: &File) -> io::Result<()> {
        file.write_all_at(&self.bytes, self.offset)?;
        self.offset += self.bytes.len() as u64;
        self.bytes.clear();
        self.bytes.shrink_to(1 << 20);
        Ok(())
    }
}

fn checksum(salt: u64, offset: u64, kind: Kind, body: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&salt.to_le_bytes());
    hasher.update(&offset.to_le_bytes());
    hasher.update(&[kind as u8]);
    hasher.update(body);
    hasher.finalize()
}

/// A file of frames, open for reading.
pub struct FrameFile {
    file: File,
    salt: u64,
    pub len: u64,
}

impl FrameFile {
    pub fn open(path: &std::path::Path, salt: u64) -> io::Result<Self> {
        let file = File::open(path)?;
        Ok(Self { len: file.metadata()?.len(), file, salt })
    }

    fn fill(&self, bytes: &mut [u8], offset: u64) -> Result<(), ReadError> {
        if offset.saturating_add(bytes.len() as u64) > self.len {
            return Err(ReadError::Damaged);
        }
        Ok(self.file.read_exact_at(bytes, offset)?)
    }

    pub fn check_preamble(&self) -> Result<(), ReadError> {
        let mut bytes = [0; PREAMBLE_LEN as usize];
        self.fill(&mut bytes, 0)?;
        let (checked, sum) = bytes.split_at(16);
        if !checked.starts_with(MAGIC) || sum != crc32fast::hash(checked).to_le_bytes() {
            return Err(ReadError::Damaged);
        }
        match u32::from_le_bytes([bytes[12], bytes[13], bytes[14], bytes[15]]) {
            VERSION => Ok(()),
            other => Err(ReadError::NewerFormat(other)),
        }
    }

    /// The body of the frame at `offset`, which must be of this kind.
    pub fn read(&self, kind: Kind, offset: u64) -> Result<Vec<u8>, ReadError> {
        let mut head = [0; HEAD_LEN];
        self.fill(&mut head, offset)?;
        let [len, sum] = [0, 4].map(|at| u32::from_le_bytes(std::array::from_fn(|n| head[at + n])));
        if head[8] != kind as u8 || u64::from(len) > self.len - offset {
            return Err(ReadError::Damaged);
        }
        let mut body = vec![0; len as usize];
        self.fill(&mut body, offset + HEAD_LEN as u64)?;
        if checksum(self.salt, offset, kind, &body) == sum {
            Ok(body)
        } else {
            Err(ReadError::Damaged)
        }
    }

    pub fn read_json<T: serde::de::DeserializeOwned>(
        &self,
        kind: Kind,
        offset: u64,
    ) -> Result<T, ReadError> {
        serde_json::from_slice(&self.read(kind, offset)?).or(Err(ReadError::Damaged))
    }
}
