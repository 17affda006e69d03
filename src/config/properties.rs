//! The syntax of `mama.properties` as the OpenMAMA library reads it, which is not Java's.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;

/// Looks up an environment variable.
pub type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

/// The keys that have a value.
pub fn parse(text: &str, environment: Environment) -> BTreeMap<String, String> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let mut chars = text.chars().peekable();
    let mut properties = BTreeMap::new();
    while let Some(key) = key(&mut chars) {
        match value(&mut chars) {
            value if value.is_empty() => properties.remove(&key),
            value => properties.insert(key, expand(&value, environment).unwrap_or(value)),
        };
    }
    properties
}

/// Reads from the start of a line to the end of a separator. A line without one adds to the key.
fn key(chars: &mut Peekable<Chars>) -> Option<String> {
    let mut key = String::new();
    skip_to_content(chars);
    loop {
        match chars.next()? {
            '\n' => skip_to_content(chars),
            '\\' => key.extend(escaped(chars)),
            '=' | ':' => return Some(key),
            ' ' | '\t' => {
                skip_blanks(chars);
                chars.next_if(|&c| c == '=' || c == ':');
                return Some(key);
            }
            other => key.push(other),
        }
    }
}

/// From the start of a line, passes a comment or the indentation. A comment needs its line end.
fn skip_to_content(chars: &mut Peekable<Chars>) {
    if matches!(chars.peek(), Some('#' | '!')) && chars.clone().any(|c| c == '\n') {
        while chars.next_if(|&c| c != '\n').is_some() {}
    }
    skip_blanks(chars);
}

fn skip_blanks(chars: &mut Peekable<Chars>) {
    while chars.next_if(|&c| c == ' ' || c == '\t').is_some() {}
}

/// Reads to the end of the line. White space is dropped wherever it stands.
fn value(chars: &mut Peekable<Chars>) -> String {
    let mut value = String::new();
    while let Some(c) = chars.next().filter(|&c| c != '\n') {
        match c {
            '\\' => value.extend(escaped(chars)),
            ' ' | '\t' => {}
            other => value.push(other),
        }
    }
    value
}

/// What follows a backslash. Before a line end it continues the line.
fn escaped(chars: &mut Peekable<Chars>) -> Option<char> {
    match chars.next()? {
        '\n' => None,
        'n' => Some('\n'),
        'r' => Some('\r'),
        't' => Some('\t'),
        other => Some(other),
    }
}

/// Fills in `$(NAME)`, or else `${NAME}`. `None` if any name is unset or unclosed.
fn expand(value: &str, environment: Environment) -> Option<String> {
    let (open, close) = if value.contains("$(") { ("$(", ')') } else { ("${", '}') };
    let mut pieces = value.split(open);
    let mut expanded = pieces.next()?.to_owned();
    for piece in pieces {
        let (name, rest) = piece.split_once(close)?;
        expanded += &environment(name)?;
        expanded += rest;
    }
    Some(expanded)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(serde::Deserialize)]
    struct Case {
        text: String,
        env: BTreeMap<String, String>,
        properties: BTreeMap<String, Option<String>>,
    }

    #[test]
    fn a_carriage_return_alone_ends_a_line() {
        let read = parse("# note\ra=b\rc=d\r", &|_| None);
        assert_eq!(read, [("a".into(), "b".into()), ("c".into(), "d".into())].into());
    }

    #[test]
    fn reads_what_the_openmama_library_read() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cases/openmama/properties.jsonl");
        let cases = std::fs::read_to_string(path).unwrap();
        assert_eq!(cases.lines().count(), 33);
        for line in cases.lines() {
            let case: Case = serde_json::from_str(line).unwrap();
            let set = case.properties.into_iter().filter_map(|(key, value)| Some((key, value?)));
            let read = parse(&case.text, &|name| case.env.get(name).cloned());
            assert_eq!(read, set.collect(), "{:?}", case.text);
        }
    }
}
