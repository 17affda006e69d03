//! Messages as the rows of a Parquet file.
//!
//! A column's type is known only when all its values have been seen. So the messages wait in a
//! temporary file, and are gone through twice.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Seek, Write};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use async_nats::Message;
use indexmap::IndexMap;
use indicatif::ProgressBar;
use parquet::basic::{Compression, ZstdLevel};
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::Type;
use serde_json::{Map, Value, json};

use super::columns::{Column, Kind};
use crate::cli::{client, subscribe};
use crate::clock::Micros;
use crate::moment;

/// The columns that every file begins with.
const OWN: [&str; 3] = ["time", "subject", "suspect"];
const MAX_COLUMNS: usize = 4096;
/// A group of rows is held in memory. It ends at either of these.
const GROUP_CELLS: usize = 8 << 20;
const GROUP_BYTES: usize = 64 << 20;

type Fields = Map<String, Value>;
/// The values of the own columns, and a message's fields.
type Line = ([Value; 3], Fields);

pub struct Table {
    waiting: BufWriter<File>,
    messages: u64,
    /// By the field's name, in the order of their first values.
    kinds: IndexMap<String, Kind>,
    /// Why each suspect subject is so.
    marks: HashMap<String, String>,
}

/// Passes each of a message's rows to `visit`: one for each level of a book, or else the one.
fn for_each_row(
    mut fields: Fields,
    mut visit: impl FnMut(&mut dyn Iterator<Item = (&String, &Value)>) -> Result<()>,
) -> Result<()> {
    let are_levels =
        |levels: &Value| levels.as_array().is_some_and(|all| all.iter().all(Value::is_object));
    let levels = fields
        .get("wPriceLevels")
        .is_some_and(are_levels)
        .then(|| fields.shift_remove("wPriceLevels"))
        .flatten();
    let levels = levels
        .as_ref()
        .and_then(Value::as_array)
        .into_iter()
        .flatten()
        .filter_map(Value::as_object);
    let none = Fields::new();
    let mut levels = levels.peekable();
    let no_level = levels.peek().is_none().then_some(&none);
    for level in levels.chain(no_level) {
        visit(&mut fields.iter().filter(|(name, _)| !level.contains_key(*name)).chain(level))?;
    }
    Ok(())
}

impl Table {
    pub fn new(folder: &Path) -> Result<Self> {
        let waiting = BufWriter::new(tempfile::tempfile_in(folder)?);
        Ok(Self { waiting, messages: 0, kinds: IndexMap::new(), marks: HashMap::new() })
    }

    pub fn note_event(&mut self, event: &Value) {
        let text = |key: &str| event[key].as_str().unwrap_or_default();
        match text("event") {
            "start" => self.marks.clear(),
            "suspect" => _ = self.marks.insert(text("subject").into(), text("reason").into()),
            "ok" => _ = self.marks.remove(text("subject")),
            _ => {}
        }
    }

    /// An image says for itself whether it is suspect.
    pub fn note_mark(&mut self, message: &Message) {
        match (
            client::header(message, "Tickwell-Cache"),
            client::header(message, "Tickwell-Reason"),
        ) {
            (Some("suspect"), Some(reason)) => {
                _ = self.marks.insert(message.subject.to_string(), reason.into())
            }
            (Some(_), _) => _ = self.marks.remove(message.subject.as_str()),
            (None, _) => {}
        }
    }

    pub fn add(&mut self, message: &Message, time: Micros) -> Result<()> {
        let fields: Fields = serde_json::from_slice(&message.payload).or_else(|_| {
            let (key, value) = subscribe::body(&message.payload);
            serde_json::from_str(&format!(r#"{{"{key}":{value}}}"#))
        })?;
        let subject = message.subject.as_str();
        let own = [json!(moment::text(time)), json!(subject), json!(self.marks.get(subject))];
        serde_json::to_writer(&mut self.waiting, &(own, &fields))?;
        writeln!(self.waiting)?;
        self.messages += 1;
        if fields.get("MdMsgType").is_some_and(|kind| kind == "DELETE") {
            self.marks.remove(subject);
        }
        for_each_row(fields, |row| {
            for (name, value) in row {
                match self.kinds.get_mut(name) {
                    Some(kind) => *kind = kind.with(value),
                    None => _ = self.kinds.insert(name.clone(), Kind::for_name(name).with(value)),
                }
            }
            ensure!(
                self.kinds.len() <= MAX_COLUMNS,
                "more than {MAX_COLUMNS} different fields; export .jsonl instead"
            );
            Ok(())
        })
    }

    /// The own columns, and then one for each field. Readers ignore case, so names differ in more.
    fn columns(&self) -> Vec<Column> {
        let own = OWN.into_iter().zip([Kind::Time, Kind::Text, Kind::Text]);
        let mut taken = std::collections::HashSet::new();
        let named = own.chain(self.kinds.iter().map(|(name, &kind)| (name.as_str(), kind))).map(
            |(name, kind)| {
                let mut name = name.to_owned();
                while name.is_empty() || !taken.insert(name.to_lowercase()) {
                    name.push('_');
                }
                Column::new(name, kind)
            },
        );
        named.collect()
    }

    pub fn write(&mut self, file: &File, bar: &ProgressBar) -> Result<()> {
        let mut columns = self.columns();
        let types =
            columns.iter().map(|column| column.schema().map(Arc::new)).collect::<Result<_, _>>()?;
        let schema = Type::group_type_builder("tickwell").with_fields(types).build()?;
        let properties =
            WriterProperties::builder().set_compression(Compression::ZSTD(ZstdLevel::default()));
        let mut writer = SerializedFileWriter::new(file, schema.into(), properties.build().into())?;
        let mut write_group = |columns: &mut [Column], rows: usize| {
            let mut group = writer.next_row_group()?;
            columns.iter_mut().try_for_each(|column| column.write(rows, &mut group))?;
            group.close().map(drop)
        };
        self.waiting.rewind()?;
        bar.set_length(self.messages);
        let (mut rows, mut bytes) = (0, 0);
        for line in BufReader::new(self.waiting.get_ref()).lines() {
            let line = line?;
            let (own, fields): Line = serde_json::from_str(&line)?;
            for_each_row(fields, |row| {
                columns
                    .iter_mut()
                    .zip(&own)
                    .for_each(|(column, value)| bytes += column.put(rows, value));
                for (name, value) in row {
                    let index =
                        self.kinds.get_index_of(name).expect("every field has been seen before");
                    bytes += columns[OWN.len() + index].put(rows, value);
                }
                rows += 1;
                if rows * columns.len() >= GROUP_CELLS || bytes >= GROUP_BYTES {
                    write_group(&mut columns, rows)?;
                    (rows, bytes) = (0, 0);
                }
                Ok(())
            })?;
            bar.inc(1);
        }
        if rows > 0 {
            write_group(&mut columns, rows)?;
        }
        writer.close()?;
        Ok(())
    }
}
