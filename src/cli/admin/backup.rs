//! Images to and from a file on the client's machine, a page at a time.

use std::fs::File;
use std::io::Seek;
use std::path::Path;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use super::Admin;
use crate::broker::report::{Exported, Restored};
use crate::store::images::{Block, Reader, Writer};

/// Returns the number of images.
pub async fn write(admin: &mut Admin, path: &Path, pattern: &str) -> Result<u64> {
    let cannot_write = || format!("cannot write {}", path.display());
    let mut writer = Writer::create(path).with_context(cannot_write)?;
    let (mut images, mut next) = (0, Some(0));
    while let Some(from) = next {
        let target = json!({"pattern": pattern, "from": from}).to_string();
        let page: Exported = admin.ask("images.export", target).await?;
        let records = BASE64_STANDARD.decode(page.records)?;
        writer.write(&Block::Records(records)).with_context(cannot_write)?;
        (images, next) = (images + page.images, page.next);
    }
    writer.finish().with_context(cannot_write)?;
    Ok(images)
}

pub async fn restore(admin: &mut Admin, path: &Path) -> Result<Restored> {
    let file = verified(path).with_context(|| format!("restored nothing: {}", path.display()))?;
    let (mut reader, mut total) = (Reader::new(file)?, Restored::default());
    while let Some(block) = reader.next_block()? {
        if let Block::Records(records) = block {
            let page: Result<Restored> = admin.ask("images.restore", records).await;
            let page = page.with_context(|| format!("stopped after {} images", total.restored))?;
            total.restored += page.restored;
            total.skipped += page.skipped;
        }
    }
    Ok(total)
}

/// Reads the file to its end first, so that a damaged one changes nothing.
fn verified(path: &Path) -> Result<File> {
    let mut file = File::open(path)?;
    let mut reader = Reader::new(&file)?;
    while reader.next_block()?.is_some() {}
    file.rewind()?;
    Ok(file)
}
