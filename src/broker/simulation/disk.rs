//! Spill files in memory, whose writes tear and whose reads come back damaged.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use fastrand::Rng;
use parking_lot::Mutex;

use crate::store::spill::Files;

#[derive(Default)]
pub struct Disk {
    pub files: BTreeMap<u64, Vec<u8>>,
    /// One call in this many fails; none if zero.
    pub fault_rate: u32,
}

pub struct FaultyFiles(pub Arc<Mutex<Disk>>, pub Rng);

impl FaultyFiles {
    fn fails(&mut self) -> bool {
        let rate = self.0.lock().fault_rate;
        rate > 0 && self.1.u32(..rate) == 0
    }
}

impl Files for FaultyFiles {
    fn write_at(&mut self, file: u64, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let torn = self.fails().then(|| self.1.usize(..bytes.len()));
        let files = &mut self.0.lock().files;
        let file = files.entry(file).or_default();
        let written = &bytes[..torn.unwrap_or(bytes.len())];
        let place = offset as usize..offset as usize + written.len();
        file.resize(file.len().max(place.end), 0);
        assert!(file[place.clone()].iter().all(|&byte| byte == 0), "a block is written over");
        file[place].copy_from_slice(written);
        if torn.is_some() { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) }
    }

    fn read_at(&mut self, file: u64, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        bytes.copy_from_slice(&self.0.lock().files[&file][offset as usize..][..bytes.len()]);
        if self.fails() {
            bytes[self.1.usize(..bytes.len())] ^= 1;
        }
        Ok(())
    }

    fn remove(&mut self, file: u64) {
        self.0.lock().files.remove(&file);
    }
}
