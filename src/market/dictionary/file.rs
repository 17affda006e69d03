//! OpenMAMA's dictionary files: one `fid|name|type` to a line.
//!
//! The format has no comments, but OpenMAMA reads the fid and the type with `atoi`, so people's
//! comments load there: text after a number is ignored, and a line that starts with none has the
//! fid 0, which no field is looked up by.

use crate::market::DecodeError;
use crate::market::field::Type;

/// OpenMAMA's number for a field of no known type.
const UNKNOWN: Type = Type(100);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum DictionaryError {
    #[error("line {line}: expected fid|name|type, with a fid up to 65535 and a type up to 255")]
    BadLine { line: usize },
    #[error("no line has the form fid|name|type")]
    Empty,
    #[error(transparent)]
    Limit(#[from] DecodeError),
}

/// One line of a dictionary file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Declared {
    pub fid: u16,
    pub name: String,
    pub kind: Type,
}

#[derive(Default)]
pub struct File {
    pub declared: Vec<Declared>,
    /// By line number, what may not be read as its author meant.
    pub doubts: Vec<(usize, &'static str)>,
}

impl File {
    pub fn read(text: &str) -> Result<Self, DictionaryError> {
        let mut file = Self::default();
        let lines = text.lines().flat_map(|line| line.split('\r'));
        for (line, number) in lines.zip(1..) {
            // Files that were joined have a byte order mark in the middle too.
            file.add(line.trim_start_matches('\u{feff}').trim(), number)?;
        }
        if file.declared.is_empty() {
            return Err(DictionaryError::Empty);
        }
        Ok(file)
    }

    fn add(&mut self, line: &str, number: usize) -> Result<(), DictionaryError> {
        if line.is_empty() || line.starts_with('#') {
            return Ok(());
        }
        let mut parts = line.split('|').map(str::trim);
        let fid = parts.next().and_then(leading_digits);
        let name = parts.next().filter(|name| !name.is_empty());
        let (Some(fid), Some(name), Some(kind)) = (fid, name, parts.next()) else {
            self.doubts.push((number, "passed over, as it is not fid|name|type"));
            return Ok(());
        };
        if name.contains(char::REPLACEMENT_CHARACTER) {
            self.doubts.push((number, "the name is not UTF-8, so only the fid will match"));
        }
        let too_large = |_| DictionaryError::BadLine { line: number };
        let kind = match leading_digits(kind) {
            Some(digits) => Type(digits.parse().map_err(too_large)?),
            None => {
                self.doubts.push((number, "the type is not a number, so the field has none"));
                UNKNOWN
            }
        };
        let fid = fid.parse().map_err(too_large)?;
        self.declared.push(Declared { fid, name: name.to_owned(), kind });
        Ok(())
    }
}

fn leading_digits(text: &str) -> Option<&str> {
    let text = text.strip_prefix('+').unwrap_or(text);
    text.split(|c: char| !c.is_ascii_digit()).next().filter(|digits| !digits.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_openmama_loads_is_read_as_it_was_meant() {
        let text = "# fid|name|type\r\nfid|name|type\r\n#9002|Old|8\r\n9001|Desk|8 # ours | theirs\r\n\
                    \r\n\u{feff} 9003 | Lot# | 19 |\r\n9004|Note|STRING\r\n9005||8\r\n9006,Comma,8";
        let file = File::read(text).unwrap();
        let fields = file.declared.iter().map(|field| (field.fid, &*field.name, field.kind));
        let expected =
            [(9001, "Desk", Type::STRING), (9003, "Lot#", Type::U32), (9004, "Note", UNKNOWN)];
        assert_eq!(Vec::from_iter(fields), expected);
        assert_eq!(Vec::from_iter(file.doubts.iter().map(|doubt| doubt.0)), [2, 7, 8, 9]);
    }
}
