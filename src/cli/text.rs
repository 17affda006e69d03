//! What the commands print. Subjects, fields and names are users' text and never drive the terminal.

use std::borrow::Cow;
use std::fmt::{Display, Write as _};
use std::io::{self, IsTerminal, Write as _};

use comfy_table::{CellAlignment, Table, presets};
use serde_json::Value;

/// The choice between output for people and output for programs.
#[derive(clap::Args, Clone, Copy)]
pub struct Output {
    /// Print JSON on a terminal too
    #[arg(long, global = true)]
    json: bool,
    /// Print text into a pipe too
    #[arg(long, global = true, conflicts_with = "json")]
    text: bool,
}

impl Output {
    pub fn is_json(self) -> bool {
        self.json || !(self.text || io::stdout().is_terminal())
    }

    /// Prints `value` for a program, or else the text, which must be printable already.
    pub fn print(
        self,
        value: &impl serde::Serialize,
        for_people: impl FnOnce() -> String,
    ) -> anyhow::Result<()> {
        Ok(if self.is_json() { json_line(&serde_json::json!(value)) } else { line(for_people()) }?)
    }
}

/// Escapes control characters and those that reorder text. The escapes are JSON's, so compact
/// JSON keeps its meaning.
pub fn printable(text: &str) -> Cow<'_, str> {
    let drives =
        |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(drives) {
        return text.into();
    }
    let mut escaped = String::with_capacity(text.len() + 8);
    for c in text.chars() {
        if drives(c) {
            let _ = write!(escaped, "\\u{:04x}", c as u32);
        } else {
            escaped.push(c);
        }
    }
    escaped.into()
}

/// A JSON value as one printable line, a string without its quotes.
pub fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => printable(text).into(),
        other => printable(&other.to_string()).into(),
    }
}

/// Prints a line. Unlike `println!`, it does not panic when the reader has gone.
pub fn line(text: impl Display) -> io::Result<()> {
    writeln!(io::stdout(), "{text}")
}

pub fn json_line(value: &Value) -> io::Result<()> {
    line(printable(&value.to_string()))
}

/// Tells the user something on standard error.
pub fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "{}", printable(&text.to_string()));
}

/// A table without borders. Columns from `first_number` on are aligned to the right.
pub fn table(
    header: &[&str],
    first_number: usize,
    rows: impl IntoIterator<Item = Vec<String>>,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header);
    for row in rows {
        table.add_row(row.iter().map(|text| printable(text)));
    }
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        if index >= first_number {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn escapes_what_would_drive_a_terminal() {
        assert_eq!(
            printable("é\x1b[2J\r\u{9b}\u{202e}\x7f"),
            r"é\u001b[2J\u000d\u009b\u202e\u007f"
        );
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]
        #[test]
        fn json_keeps_its_meaning(text in r"[\x00-\xff\u{2020}-\u{2070}]{0,20}") {
            let value = Value::String(text);
            let printed = printable(&value.to_string()).into_owned();
            prop_assert!(!printed.contains(char::is_control));
            prop_assert_eq!(serde_json::from_str::<Value>(&printed)?, value);
        }
    }
}
