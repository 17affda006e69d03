//! Text that is searched for, in any letter case.

use serde_json::Value;

pub struct Needle(String);

/// By way of the upper case, so that `ß` meets `SS`, and `ς` meets `σ`.
fn fold(text: &str) -> String {
    text.chars().flat_map(char::to_uppercase).flat_map(char::to_lowercase).collect()
}

impl Needle {
    /// With no text, it is found everywhere.
    pub fn new(text: Option<&str>) -> Self {
        Self(fold(text.unwrap_or_default()))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn is_in(&self, text: impl AsRef<[u8]>) -> bool {
        let (needle, text) = (self.0.as_bytes(), text.as_ref());
        if self.is_empty() {
            true
        } else if text.is_ascii() {
            text.windows(needle.len()).any(|part| part.eq_ignore_ascii_case(needle))
        } else {
            fold(&String::from_utf8_lossy(text)).contains(&self.0)
        }
    }

    pub fn is_in_number(&self, number: u64) -> bool {
        self.is_in(itoa::Buffer::new().format(number))
    }

    /// Whether it is in a value, at any depth. Names do not count.
    pub fn is_in_json(&self, value: &Value) -> bool {
        match value {
            Value::String(text) => self.is_in(text),
            Value::Number(number) => self.is_in(number.to_string()),
            Value::Array(items) => items.iter().any(|item| self.is_in_json(item)),
            Value::Object(members) => members.values().any(|member| self.is_in_json(member)),
            Value::Null | Value::Bool(_) => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_letter_case_does_not_matter_in_any_script() {
        for (typed, text) in
            [("ibm", "md.IBM"), ("ÄÖ", "md.äö"), ("ΟΔΟΣ", "οδος"), ("ß", "STRASSE")]
        {
            assert!(Needle::new(Some(typed)).is_in(text), "{typed} in {text}");
        }
        assert!(!Needle::new(Some("ä")).is_in("a"));
    }
}
