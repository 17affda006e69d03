//! A feed from a file of JSON lines, `{"subject":…,"fields":{…}}`.

use std::collections::HashMap;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::value::RawValue;

use super::tape::{Loop, Tape};

const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];

/// Each message goes to `PREFIX.N.SUBJECT` for every N below `copies`, with its fields as written.
pub fn read(file: &Path, prefix: &str, copies: usize) -> Result<Loop> {
    let bytes = std::fs::read(file)?;
    let mut text = String::new();
    if bytes.starts_with(GZIP_MAGIC) {
        flate2::read::MultiGzDecoder::new(&bytes[..]).read_to_string(&mut text)?;
    } else {
        text = String::from_utf8(bytes)?;
    }
    let mut tape = Tape::default();
    let mut indices = HashMap::new();
    let lines = serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}'));
    for line in lines.into_iter::<HashMap<String, &RawValue>>() {
        let line = line?;
        let part = |name| line.get(name).with_context(|| format!("a line has no {name}"));
        let subject: String = serde_json::from_str(part("subject")?.get())?;
        let payload = part("fields")?.get().as_bytes();
        for copy in 0..copies {
            let name = format!("{prefix}.{copy}.{subject}");
            match indices.get(&name) {
                Some(&index) => tape.add(index, payload),
                None => _ = indices.insert(name.clone(), tape.add_subject(name, payload)),
            }
        }
    }
    ensure!(!indices.is_empty(), "it has no messages");
    Ok(tape.into_loop())
}
