//! Bad input for everything that reads a segment.

use std::sync::Arc;

use super::block::Block;
use super::cursor::{Cursor, Found, Wanted};
use super::entry::Entries;
use super::frame::{Frames, Kind};
use super::segment::{Head, Rules};
use super::varint;
use super::writer::{Settings, Writer};
use crate::store::disk::DiskBudget;

/// No input panics or makes a reader go on for ever. So that checksums do not turn it all away, it
/// is also read as the streams of a block, and as the bodies of a file's frames.
pub fn fuzz(bytes: &[u8]) {
    let parts = Vec::from_iter(bytes.split(|&byte| byte == 0xfe));
    let part = |index: usize| parts.get(index).copied().unwrap_or_default();
    let mut block = vec![1, bytes.len() as u8 % 8, 5, 0];
    for stream in (0..5).map(part) {
        varint::put(stream.len() as u64, &mut block);
        if !stream.is_empty() {
            varint::put_bytes(&zstd::bulk::compress(stream, 1).unwrap(), &mut block);
        }
    }
    for block in [&block[..], bytes].into_iter().filter_map(Block::read) {
        block.for_each(|_| Some(b"a"), |_| {});
    }

    let mut frames = Frames::new(1);
    frames.add_json(Kind::Head, &Head::default());
    frames.add(Kind::Block, |out| out.extend(&block));
    read_file(&frames.bytes);
    let bucket = frames.add(Kind::Bucket, |out| out.extend(part(5)));
    let directory = frames.add(Kind::Directory, |out| out.extend(bucket.to_le_bytes()));
    let table = frames.add(Kind::Table, |out| out.extend(part(6)));
    let end = serde_json::json!({"number": 9, "time": 9});
    let summary =
        serde_json::json!({"whole": 2, "end": end, "directory": directory, "table": table});
    let summary = frames.add_json(Kind::Summary, &summary);
    frames.add(Kind::Trailer, |out| out.extend(summary.to_le_bytes()));
    read_file(&frames.bytes);
    read_file(bytes);
}

fn read_file(bytes: &[u8]) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("1-1.history"), bytes).unwrap();
    let settings =
        Settings { keep: 100, max_disk: u64::MAX, max_waiting: 0, rules: Rules::default() };
    let disk = Arc::new(DiskBudget::new(folder.path().into(), None));
    let Ok(writer) = Writer::open(folder.path(), settings, disk) else { return };
    let snapshot = writer.history.snapshot(10);
    snapshot.earlier(b"a", 9, 1);
    let all = Wanted::Those(Arc::new(|_| true));
    for mut cursor in
        [Cursor::changes(&snapshot, all, 2, 9), Cursor::images(&snapshot, Wanted::one(b"a"), 8)]
    {
        let mut out = Vec::new();
        let mut found =
            std::iter::repeat_with(|| cursor.read(&snapshot, &mut out)).take(bytes.len() + 9);
        assert!(found.any(|found| found == Found::End));
        let mut entries = Entries(&out);
        entries.by_ref().for_each(drop);
        assert!(entries.0.is_empty());
    }
}
