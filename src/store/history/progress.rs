//! The file `progress`: how far the history is safely on disk.
//!
//! It is rewritten also while nothing changes, so that the hole after a crash starts at the crash
//! and not at the last message. Losing it only makes a hole longer.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::frame::{self, FrameFile, Frames, Kind};
use super::segment::End;

const NAME: &str = "progress";

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Progress {
    pub end: End,
    /// After a clean shutdown: a digest of the images. A start with the same goes on with no hole.
    pub images: Option<u64>,
}

impl Progress {
    pub fn read(folder: &Path) -> Option<Self> {
        let file = FrameFile::open(&folder.join(NAME), 0).ok()?;
        file.check_preamble().ok()?;
        file.read_json(Kind::Progress, frame::PREAMBLE_LEN).ok()
    }

    pub fn write(&self, file: &File) -> io::Result<()> {
        let mut frames = Frames::new(0);
        frames.add_json(Kind::Progress, self);
        frames.write_to(file)
    }

    pub fn open(folder: &Path) -> io::Result<File> {
        File::options().write(true).create(true).truncate(false).mode(0o600).open(folder.join(NAME))
    }
}

/// Makes the next start in `folder` begin with a hole, if a history is there at all.
pub fn note_unrecorded_run(folder: &Path) -> io::Result<()> {
    let Some(Progress { end, images: Some(_) }) = Progress::read(folder) else { return Ok(()) };
    let file = Progress::open(folder)?;
    Progress { end, images: None }.write(&file)?;
    file.sync_data()
}
