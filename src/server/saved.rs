//! Keeping a VPN's images across restarts.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use parking_lot::Mutex;

use crate::broker::{Import, Vpn};
use crate::cache::{Cache, Position, Reason, SavedImage};
use crate::clock;
use crate::store::images::{Block, ReadError, Reader, Writer};

/// Also bounds how long a save holds one shard's lock.
const BLOCK_BYTES: usize = 64 << 10;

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
        match saved.read() {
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

    fn set_aside(&self, why: &str) -> anyhow::Result<PathBuf> {
        let kept = self.path.with_added_extension(format!("{why}-{}", clock::now()));
        std::fs::rename(&self.path, &kept)
            .with_context(|| format!("cannot move {:?}", self.path))?;
        Ok(kept)
    }

    /// Returns how many images were left out.
    fn read(&self) -> Result<u64, ReadError> {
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
                    let how = Import { mark: Some(Reason::Restart), replace: true };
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
