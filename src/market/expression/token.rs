//! The words of an expression. Literals are written as in Java, and strings as in SQL.

use super::number::Numeric;
use super::tree::{Dialect, ExpressionError};

const KEYWORDS: [&str; 11] =
    ["NOT", "AND", "OR", "BETWEEN", "LIKE", "IN", "IS", "NULL", "ESCAPE", "TRUE", "FALSE"];
/// A symbol comes before any that it starts with.
const SYMBOLS: [&str; 13] = ["<>", "<=", ">=", "=", "<", ">", "+", "-", "*", "/", "(", ")", ","];

#[derive(Clone, Debug)]
pub enum Token<'a> {
    /// One of [`KEYWORDS`] or [`SYMBOLS`].
    Fixed(&'static str),
    Name(&'a str),
    Number(Numeric),
    Text(String),
    End,
}

/// Each token with the offset of its first byte. The last is [`Token::End`].
pub fn split(text: &str, dialect: Dialect) -> Result<Vec<(Token<'_>, usize)>, ExpressionError> {
    let mut tokens = Vec::new();
    let mut rest = text;
    loop {
        rest = rest.trim_ascii_start();
        let offset = text.len() - rest.len();
        let (token, len) =
            first(rest, dialect).map_err(|cause| ExpressionError::new(cause, text, offset))?;
        tokens.push((token, offset));
        if len == 0 {
            return Ok(tokens);
        }
        rest = &rest[len..];
    }
}

fn is_in_name(character: char) -> bool {
    character.is_alphanumeric() || matches!(character, '_' | '$')
}

/// The token that `text` starts with, and its length.
fn first(text: &str, dialect: Dialect) -> Result<(Token<'_>, usize), String> {
    let Some(character) = text.chars().next() else { return Ok((Token::End, 0)) };
    if let Some(symbol) = SYMBOLS.into_iter().find(|symbol| text.starts_with(symbol)) {
        return Ok((Token::Fixed(symbol), symbol.len()));
    }
    match character {
        '\'' => string(text),
        '0'..='9' | '.' => {
            let word = &text[..number_len(text)];
            let number = number(word, dialect).ok_or_else(|| format!("{word} is not a number"))?;
            Ok((Token::Number(number), word.len()))
        }
        _ if is_in_name(character) => {
            let word = text.split(|character| !is_in_name(character)).next().unwrap_or(text);
            let keyword = KEYWORDS.into_iter().find(|keyword| keyword.eq_ignore_ascii_case(word));
            Ok((keyword.map_or(Token::Name(word), Token::Fixed), word.len()))
        }
        '"' => Err("a string takes single quotes, not the double one".into()),
        '!' => Err("expected <> or NOT in place of the !".into()),
        _ => Err(format!("unexpected {character:?}")),
    }
}

fn string(text: &str) -> Result<(Token<'_>, usize), String> {
    let mut value = String::new();
    let mut rest = &text[1..];
    loop {
        let (part, after) =
            rest.split_once('\'').ok_or("no quote closes the string that starts")?;
        value.push_str(part);
        // A quote inside a string is written twice.
        let Some(after) = after.strip_prefix('\'') else {
            return Ok((Token::Text(value), text.len() - after.len()));
        };
        value.push('\'');
        rest = after;
    }
}

fn hexadecimal(word: &str) -> Option<&str> {
    word.strip_prefix("0x").or_else(|| word.strip_prefix("0X"))
}

/// The length of the number that `text` starts with, and of any letters that cling to it.
fn number_len(text: &str) -> usize {
    let has_exponent = hexadecimal(text).is_none();
    let ends_number = |&(at, character): &(usize, char)| match character {
        '+' | '-' => !(has_exponent && text[..at].ends_with(['e', 'E'])),
        _ => character != '.' && !is_in_name(character),
    };
    text.char_indices().find(ends_number).map_or(text.len(), |(at, _)| at)
}

fn number(word: &str, dialect: Dialect) -> Option<Numeric> {
    let whole = word.strip_suffix(['l', 'L']).unwrap_or(word);
    if let Some(digits) = hexadecimal(whole) {
        return u64::from_str_radix(digits, 16).ok().map(Numeric::from);
    }
    if whole.bytes().all(|byte| byte.is_ascii_digit()) {
        let radix = if whole.starts_with('0') { 8 } else { 10 };
        return u64::from_str_radix(whole, radix).ok().map(Numeric::from);
    }
    let decimal = word.strip_suffix(['f', 'F', 'd', 'D']).unwrap_or(word);
    let double = decimal.parse().ok().filter(|double: &f64| double.is_finite())?;
    match dialect {
        Dialect::Market => Numeric::parse(decimal.as_bytes()),
        Dialect::Jms if word.ends_with(['f', 'F']) => {
            decimal.parse().ok().map(|float: f32| Numeric::Float(float.into()))
        }
        Dialect::Jms => Some(Numeric::Float(double)),
    }
}
