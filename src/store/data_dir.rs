//! The data directory: private to its owner, and to one broker at a time.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum LockError {
    #[error("data_dir {0:?} is locked: it is in use by another broker")]
    InUse(PathBuf),
    #[error("cannot use data_dir {0:?}: {1}")]
    Io(PathBuf, io::Error),
}

/// Holds the lock until it is dropped or the process ends, however it ends.
#[derive(Debug)]
pub struct Guard {
    _file: File,
}

/// Locks `dir`, making it if need be.
pub fn lock(dir: &Path) -> Result<Guard, LockError> {
    let failed = |error| LockError::Io(dir.to_owned(), error);
    create_private_dir(dir).map_err(failed)?;
    let file = File::options().append(true).create(true).mode(0o600).open(dir.join("lock"));
    let file = file.map_err(failed)?;
    match file.try_lock() {
        Ok(()) => Ok(Guard { _file: file }),
        Err(TryLockError::WouldBlock) => Err(LockError::InUse(dir.to_owned())),
        Err(TryLockError::Error(error)) => Err(failed(error)),
    }
}

/// Makes `dir` and its missing parents, for their owner alone and so that they survive a crash.
pub fn create_private_dir(dir: &Path) -> io::Result<()> {
    let dir = std::path::absolute(dir)?;
    let missing = dir.ancestors().take_while(|folder| !folder.exists()).count();
    fs::DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
    dir.ancestors().skip(1).take(missing).try_for_each(|parent| File::open(parent)?.sync_all())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_second_lock_is_refused_until_the_first_is_dropped() {
        let root = tempfile::tempdir().unwrap();
        let dir = root.path().join("new/data");
        let first = lock(&dir).unwrap();
        assert_eq!(dir.metadata().unwrap().permissions().mode() & 0o777, 0o700);
        assert!(matches!(lock(&dir), Err(LockError::InUse(named)) if named == dir));
        drop(first);
        lock(&dir).unwrap();
    }
}
