//! Keeping a VPN's images across restarts.
//!
//! A file that was written while messages still came may lack some, and no later number shows that
//! if they had none. So a clean shutdown leaves a seal beside the file, and a start removes it.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use parking_lot::Mutex;

use crate::broker::{Import, Vpn};
use crate::cache::{Cache, Position, Reason, SavedImage};
use crate::clock;
use crate::store::images::{Block, ReadError, Reader, Writer};

/// Also bounds how long a save holds one shard's lock.
const BLOCK_BYTES: usize = 64 << 10;

/// What a seal says of the images' file at `path`. It is no seal for any other content.
fn seal_of(path: &Path) -> io::Result<String> {
    let mut file = BufReader::with_capacity(BLOCK_BYTES, File::open(path)?);
    let mut sum = crc32fast::Hasher::new();
    loop {
        let bytes = file.fill_buf()?;
        if bytes.is_empty() {
            return Ok(format!("TWCLEAN 1 {:08x}\n", sum.finalize()));
        }
        sum.update(bytes);
        let len = bytes.len();
        file.consume(len);
    }
}

pub struct SavedImages {
    vpn: Arc<Vpn>,
    path: PathBuf,
    /// The caches' count of changes when the file was last the same as they.
    saved_at: Mutex<u64>,
}

impl SavedImages {
    /// Loads the file if there is one. A damaged one is set aside, after its good start is loaded.
    pub fn load(vpn: Arc<Vpn>, path: PathBuf) -> anyhow::Result<Self> {
        let mut saved = Self { vpn, path, saved_at: Mutex::new(0) };
        let path = &saved.path;
        let is_sealed = saved.break_seal().with_context(|| format!("cannot load {path:?}"))?;
        match saved.read(if is_sealed { Reason::Restart } else { Reason::Crash }) {
            // The file does not yet say that its images came through a crash.
            Ok(0) if !is_sealed => {}
            Ok(0) => *saved.saved_at.get_mut() = saved.changes(),
            Ok(left_out) => {
                let kept = saved.set_aside("unloaded")?;
                tracing::warn!(
                    "{left_out} saved images fit no cache as now configured; they are kept in {kept:?}"
                );
            }
            Err(ReadError::Io(error)) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error @ (ReadError::Io(_) | ReadError::NewerFormat(_))) => {
                return Err(error).with_context(|| format!("cannot load {path:?}"));
            }
            Err(error) => {
                let kept = saved.set_aside("damaged")?;
                tracing::error!("{path:?} was set aside as {kept:?}: {error}");
            }
        }
        Ok(saved)
    }

    fn seal_path(&self) -> PathBuf {
        self.path.with_added_extension("clean")
    }

    /// Returns whether the file is the one that a clean shutdown wrote.
    fn break_seal(&self) -> io::Result<bool> {
        let seal = match std::fs::read(self.seal_path()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
            seal => seal?,
        };
        std::fs::remove_file(self.seal_path())?;
        let path = std::path::absolute(&self.path)?;
        path.parent().map_or(Ok(()), |folder| File::open(folder)?.sync_all())?;
        Ok(seal_of(&path).is_ok_and(|expected| expected.as_bytes() == seal))
    }

    fn set_aside(&self, why: &str) -> anyhow::Result<PathBuf> {
        let kept = self.path.with_added_extension(format!("{why}-{}", clock::now()));
        std::fs::rename(&self.path, &kept)
            .with_context(|| format!("cannot move {:?}", self.path))?;
        Ok(kept)
    }

    /// Returns how many images were left out.
    fn read(&self, mark: Reason) -> Result<u64, ReadError> {
        let (mut reader, mut left_out) = (Reader::new(File::open(&self.path)?)?, 0);
        while let Some(block) = reader.next_block()? {
            match block {
                Block::Pattern(pattern) if self.vpn.caches_named_sources() => {
                    _ = self.vpn.cache_pattern(&pattern)
                }
                Block::Pattern(_) => {}
                Block::Records(records) => {
                    let images = SavedImage::read_all(&records).or(Err(ReadError::NotImages))?;
                    // A subject that was deleted and made again during a save may be there twice.
                    let how = Import { mark: Some(mark), replace: true };
                    left_out += self.vpn.maintain(clock::now(), |batch| {
                        images.iter().filter(|image| batch.import(image, how) != Ok(true)).count()
                            as u64
                    });
                }
            }
        }
        Ok(left_out)
    }

    fn changes(&self) -> u64 {
        self.vpn.caches().all.iter().map(Cache::changes).sum()
    }

    /// Writes the images, a few at a time, unless nothing has changed.
    pub fn save(&self) -> anyhow::Result<()> {
        let (mut saved_at, changes) = (self.saved_at.lock(), self.changes());
        if changes != *saved_at {
            self.write().with_context(|| format!("cannot save the images to {:?}", self.path))?;
            *saved_at = changes;
        }
        Ok(())
    }

    /// Saves the images for the last time. No message may come any more.
    pub fn save_and_seal(&self) -> anyhow::Result<()> {
        self.save()?;
        if !self.path.exists() {
            return Ok(());
        }
        let path = self.seal_path();
        let sealed = seal_of(&self.path).and_then(|seal| {
            let mut file =
                File::options().write(true).create(true).truncate(true).mode(0o600).open(&path)?;
            file.write_all(seal.as_bytes())
        });
        sealed.with_context(|| format!("cannot write {path:?}"))
    }

    fn write(&self) -> io::Result<()> {
        let mut writer = Writer::create(&self.path)?;
        for pattern in self.vpn.caches().added_patterns() {
            writer.write(&Block::Pattern(pattern))?;
        }
        let mut position = Some(Position::default());
        while let Some(from) = position {
            let mut records = Vec::with_capacity(2 * BLOCK_BYTES);
            (_, position) = self.vpn.export(from, BLOCK_BYTES, |_, _| true, &mut records);
            writer.write(&Block::Records(records))?;
        }
        writer.finish()
    }
}
