//! A disk in memory that keeps only the promises of [`Folder`] and [`File`], and can be made to
//! fail, fill up and lose power.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use super::folder::{File, Folder};
use super::{
    Callbacks, DurableId, Ended, IdLimits, Journal, Membership, Next, Outcome, Subscriber, catalog,
    copies, log, record,
};
use crate::store::disk::DiskBudget;

/// A name that goes and a name that comes, with its inode: both or neither.
type Renaming = (Option<String>, Option<(String, usize)>);

enum Change {
    Write(usize, Vec<u8>),
    Truncate(usize),
}

#[derive(Default)]
struct Inode {
    visible: Vec<u8>,
    synced: Vec<u8>,
    unsynced: Vec<Change>,
}

fn write_into(file: &mut Vec<u8>, offset: usize, bytes: &[u8]) {
    file.resize(file.len().max(offset + bytes.len()), 0);
    file[offset..][..bytes.len()].copy_from_slice(bytes);
}

impl Inode {
    /// Keeps some pieces of the unsynced changes, later ones regardless of earlier ones.
    fn keep_at_random(&mut self, random: &mut fastrand::Rng) {
        let chance = random.u8(0..=4);
        for change in self.unsynced.drain(..) {
            match change {
                Change::Truncate(size) if random.bool() => self.synced.resize(size, 0),
                Change::Truncate(_) => {}
                Change::Write(offset, bytes) => {
                    let piece = random.usize(8..200);
                    for (index, bytes) in bytes.chunks(piece).enumerate() {
                        if random.u8(0..4) < chance {
                            write_into(&mut self.synced, offset + index * piece, bytes);
                        }
                    }
                }
            }
        }
        self.visible = self.synced.clone();
    }
}

#[derive(Default)]
pub struct Platter {
    inodes: Vec<Inode>,
    names: BTreeMap<String, usize>,
    synced_names: BTreeMap<String, usize>,
    unsynced_names: Vec<Renaming>,
    random: fastrand::Rng,
    pub operations: u64,
    /// Every operation from this one on fails without effect, as if the process had ended there.
    pub stops_at: Option<u64>,
    pub failures_per_thousand: u32,
    pub capacity: Option<usize>,
    /// Syncs of files whose names end so, or of the folder for `/`, succeed and do nothing.
    pub skips_sync_of: Option<&'static str>,
}

impl Platter {
    #[cfg_attr(not(test), expect(dead_code))]
    pub fn cut_power(&mut self) {
        for inode in &mut self.inodes {
            inode.keep_at_random(&mut self.random);
        }
        for (gone, made) in self.unsynced_names.drain(..) {
            if self.random.bool() {
                gone.and_then(|name| self.synced_names.remove(&name));
                self.synced_names.extend(made);
            }
        }
        self.names = self.synced_names.clone();
    }

    pub fn used(&self) -> usize {
        self.names.values().map(|&inode| self.inodes[inode].visible.len()).sum()
    }

    #[cfg_attr(not(test), expect(dead_code))]
    pub fn contents(&self, name: &str) -> Vec<u8> {
        self.inodes[self.names[name]].visible.clone()
    }

    /// Makes or changes a file behind the journal's back.
    pub fn put(&mut self, name: &str, bytes: &[u8]) {
        let inode = *self.names.entry(name.into()).or_insert(self.inodes.len());
        self.inodes.resize_with(self.inodes.len().max(inode + 1), Inode::default);
        self.inodes[inode] =
            Inode { visible: bytes.into(), synced: bytes.into(), unsynced: Vec::new() };
        self.synced_names.insert(name.into(), inode);
    }

    fn fails(&mut self) -> bool {
        self.random.u32(0..1000) < self.failures_per_thousand
    }
}

#[derive(Clone)]
pub struct Disk(pub Arc<Mutex<Platter>>);

impl Disk {
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(Platter {
            random: fastrand::Rng::with_seed(seed),
            ..Platter::default()
        })))
    }

    /// Starts an operation that may fail part of the way through.
    fn begin(&self) -> io::Result<MutexGuard<'_, Platter>> {
        let mut platter = self.0.lock();
        platter.operations += 1;
        let has_stopped = platter.stops_at.is_some_and(|at| platter.operations >= at);
        if has_stopped { Err(ErrorKind::BrokenPipe.into()) } else { Ok(platter) }
    }

    /// Starts an operation that happens wholly or not at all.
    fn attempt(&self) -> io::Result<MutexGuard<'_, Platter>> {
        let mut platter = self.begin()?;
        if platter.fails() { Err(ErrorKind::Other.into()) } else { Ok(platter) }
    }
}

impl Folder for Disk {
    fn path(&self, name: &str) -> PathBuf {
        name.into()
    }

    fn list(&self) -> io::Result<Vec<String>> {
        Ok(self.attempt()?.names.keys().cloned().collect())
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn File>> {
        let inode = *self.attempt()?.names.get(name).ok_or(ErrorKind::NotFound)?;
        Ok(Box::new(Handle { disk: self.clone(), inode, name: name.into() }))
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn File>> {
        let mut platter = self.attempt()?;
        let fresh = platter.inodes.len();
        let inode = *platter.names.entry(name.into()).or_insert(fresh);
        if inode == fresh {
            platter.inodes.push(Inode::default());
            platter.unsynced_names.push((None, Some((name.into(), inode))));
        }
        Ok(Box::new(Handle { disk: self.clone(), inode, name: name.into() }))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let mut platter = self.attempt()?;
        let inode = platter.names.remove(from).ok_or(ErrorKind::NotFound)?;
        platter.names.insert(to.into(), inode);
        platter.unsynced_names.push((Some(from.into()), Some((to.into(), inode))));
        Ok(())
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let mut platter = self.attempt()?;
        platter.names.remove(name).ok_or(ErrorKind::NotFound)?;
        platter.unsynced_names.push((Some(name.into()), None));
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let mut platter = self.attempt()?;
        if platter.skips_sync_of != Some("/") {
            platter.synced_names = platter.names.clone();
            platter.unsynced_names.clear();
        }
        Ok(())
    }
}

struct Handle {
    disk: Disk,
    inode: usize,
    name: String,
}

impl File for Handle {
    fn size(&self) -> io::Result<u64> {
        Ok(self.disk.attempt()?.inodes[self.inode].visible.len() as u64)
    }

    fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let platter = self.disk.attempt()?;
        let bytes =
            platter.inodes[self.inode].visible.get(offset as usize..offset as usize + buffer.len());
        buffer.copy_from_slice(bytes.ok_or(ErrorKind::UnexpectedEof)?);
        Ok(())
    }

    fn write(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let (mut platter, offset) = (self.disk.begin()?, offset as usize);
        let free =
            platter.capacity.map_or(u32::MAX as usize, |all| all.saturating_sub(platter.used()));
        let room = (platter.inodes[self.inode].visible.len() + free).saturating_sub(offset);
        let (size, result) = if room < bytes.len() {
            (room, Err(ErrorKind::StorageFull.into()))
        } else if platter.fails() {
            (platter.random.usize(0..=bytes.len()), Err(ErrorKind::Other.into()))
        } else {
            (bytes.len(), Ok(()))
        };
        let inode = &mut platter.inodes[self.inode];
        write_into(&mut inode.visible, offset, &bytes[..size]);
        inode.unsynced.push(Change::Write(offset, bytes[..size].into()));
        result
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        let inode = &mut self.disk.attempt()?.inodes[self.inode];
        inode.visible.resize(size as usize, 0);
        inode.unsynced.push(Change::Truncate(size as usize));
        Ok(())
    }

    /// As on Linux, what a failed sync did not write is forgotten, and the next one succeeds.
    fn sync(&self) -> io::Result<()> {
        let platter = &mut *self.disk.begin()?;
        let fails = platter.fails();
        let inode = &mut platter.inodes[self.inode];
        if fails {
            inode.keep_at_random(&mut platter.random);
            return Err(ErrorKind::Other.into());
        }
        if !platter.skips_sync_of.is_some_and(|ending| self.name.ends_with(ending)) {
            inode.synced.clone_from(&inode.visible);
            inode.unsynced.clear();
        }
        Ok(())
    }
}

/// Reads `bytes` as a catalog, then recovers and drains a segment made of them. Parts of it between
/// two `0xff` get a good frame, since no fuzzer guesses a checksum.
pub fn fuzz(bytes: &[u8]) {
    copies::decode(bytes);
    let durables = [(DurableId(0), catalog::Entry::default())].into();
    let saved = catalog::Catalog { salt: 1, next_id: 1, durables, ..Default::default() };
    let mut segment = Vec::new();
    record::put_header(&mut segment, record::MAGIC);
    for (index, part) in bytes.split(|&byte| byte == 0xff).enumerate() {
        let start = segment.len();
        segment.extend(part);
        if index % 2 == 1 && part.len() >= record::SEAL_SIZE {
            record::finish(&mut segment[start..], saved.salt);
        }
    }
    let disk = Disk::new(0);
    let (catalog, _) = copies::encode(1, &saved).expect("a catalog is JSON");
    disk.0.lock().put(copies::NAMES[0], &catalog);
    disk.0.lock().put(&log::file_name(1), &segment);

    let budget = Arc::new(DiskBudget::new(PathBuf::new(), None));
    let callbacks = Callbacks {
        on_synced: Box::new(drop),
        on_damage: Box::new(drop),
        label_dead: Box::new(|letter| letter.body.to_vec()),
    };
    let id_limits = IdLimits { window_ms: 1000, max_ids: 1000 };
    let opened = Journal::<()>::assemble(Box::new(disk), 4096, budget, id_limits, callbacks, 0);
    let (journal, mut worker) = opened.expect("no content of a segment stops recovery");
    let reader = journal.attach(DurableId(0), Membership::default(), Arc::new(Polling));
    let reader = reader.expect("the durable is in the catalog");
    for _ in 0..bytes.len() + 8 {
        worker.step(0);
        match reader.next(u64::MAX, 0) {
            Next::Message(taken) => reader.settle(taken.receipt, Outcome::Done, 0),
            Next::CaughtUp => return,
            Next::Lost(_) | Next::Waiting => {}
        }
    }
    panic!("the reader never caught up");
}

/// A subscriber that asks without being woken.
pub struct Polling;

impl Subscriber for Polling {
    fn wake(&self) {}

    fn end(&self, _: Ended) {}
}
