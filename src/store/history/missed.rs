//! The file `missed`: the times in which this node may not have had every message of its bus.
//!
//! They are no holes in the record, which has all that the node's subscribers were told. But a reader
//! must hear of them, and each is found out only after it has begun, so they are kept apart.

use std::io;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;

use super::frame::{self, FrameFile, Frames, Kind};
use super::snapshot::Hole;
use crate::clock::Micros;

const NAME: &str = "missed";
/// Past this, the oldest two become one.
const MAX_SPANS: usize = 1024;
/// The end of a span that still goes on.
const OPEN: Micros = Micros::MAX;

pub struct Missed(Mutex<State>);

struct State {
    /// Oldest first, and apart from each other.
    spans: Arc<Vec<Hole>>,
    is_saved: bool,
}

impl Missed {
    /// A damaged file may have named any time up to `end`.
    pub(super) fn read(folder: &Path, end: Micros) -> Self {
        let spans = match FrameFile::open(&folder.join(NAME), 0) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Some(Vec::new()),
            file => file.ok().and_then(|file| {
                file.check_preamble().ok()?;
                file.read_json(Kind::Missed, frame::PREAMBLE_LEN).ok()
            }),
        };
        let is_saved = spans.is_some();
        let spans = spans.unwrap_or_else(|| vec![Hole { from: 0, to: end }]);
        Self(Mutex::new(State { spans: Arc::new(spans), is_saved }))
    }

    /// Messages may be missing from `from` on, until [`Self::end`].
    pub fn begin(&self, mut from: Micros) {
        let state = &mut *self.0.lock();
        if state.spans.last().is_some_and(|last| last.to == OPEN) {
            return;
        }
        let spans = Arc::make_mut(&mut state.spans);
        while let Some(last) = spans.pop_if(|last| last.to >= from) {
            from = from.min(last.from);
        }
        spans.push(Hole { from, to: OPEN });
        if spans.len() > MAX_SPANS {
            spans[0].from = spans.remove(0).from;
        }
        state.is_saved = false;
    }

    pub fn end(&self, now: Micros) {
        let state = &mut *self.0.lock();
        if state.spans.last().is_some_and(|last| last.to == OPEN)
            && let Some(last) = Arc::make_mut(&mut state.spans).last_mut()
        {
            last.to = now.max(last.from);
            state.is_saved = false;
        }
    }

    pub(super) fn spans(&self) -> Arc<Vec<Hole>> {
        self.0.lock().spans.clone()
    }

    /// Replaces the file, if anything has changed.
    pub(super) fn save(&self, folder: &Path) -> io::Result<()> {
        if std::mem::replace(&mut self.0.lock().is_saved, true) {
            return Ok(());
        }
        let mut frames = Frames::new(0);
        frames.add_json(Kind::Missed, &*self.spans());
        let saved = tempfile::NamedTempFile::new_in(folder).and_then(|file| {
            frames.write_to(file.as_file())?;
            file.as_file().sync_data()?;
            file.persist(folder.join(NAME))?;
            Ok(())
        });
        saved.inspect_err(|_| self.0.lock().is_saved = false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_is_read() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/history-1");
        let kept = Hole { from: 1_798_783_019_421_778, to: 1_798_783_019_846_676 };
        assert_eq!(*Missed::read(&folder, 7).spans(), [kept]);
    }
}
