//! Conditions on a message or an image, in the language of JMS message selectors (JMS 2.0, 3.8.1).
//!
//! An expression knows its identifiers only by name. Whoever tests it says what each one stands
//! for, so the same engine serves `where` on fields and headers, and selectors on JMS properties.

mod bound;
mod evaluate;
mod like;
mod number;
mod parse;
mod scalar;
#[cfg(test)]
mod tests;
mod token;
mod tree;

pub use bound::Bound;
pub use number::Numeric;
pub use scalar::Scalar;
pub use tree::{Dialect, ExpressionError};

/// Two expressions are equal if they are spelt alike.
#[derive(Debug)]
pub struct Expression {
    root: tree::Node,
    names: Vec<Box<str>>,
    text: Box<str>,
    dialect: Dialect,
}

impl Expression {
    pub fn parse(text: &str, dialect: Dialect) -> Result<Self, ExpressionError> {
        let (root, names) = parse::parse(text, dialect)?;
        Ok(Self { root, names, text: text.into(), dialect })
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// Its identifiers, each once.
    pub fn names(&self) -> &[Box<str>] {
        &self.names
    }

    pub fn bound(&self) -> Option<Bound> {
        Bound::of(&self.root)
    }

    /// Whether it is true, and so neither false nor unknown, with these values for its names.
    pub fn matches<'a>(&self, value_of: impl Fn(&str) -> Scalar<'a>) -> bool {
        self.matches_numbered(|number| value_of(&self.names[number]))
    }

    /// [`Self::matches`] for a caller that knows each name by its place in [`Self::names`].
    #[inline]
    pub fn matches_numbered<'a>(&self, value_of: impl Fn(usize) -> Scalar<'a>) -> bool {
        self.root.truth(&value_of) == Some(true)
    }
}

impl PartialEq for Expression {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text && self.dialect == other.dialect
    }
}

impl Eq for Expression {}

/// Any text is refused with a place inside it, or gives an expression that can be tested.
#[cfg(any(test, fuzzing))]
pub fn fuzz(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let values = [
        Scalar::Null,
        Scalar::Bool(true),
        Scalar::Number(i64::MIN.into()),
        Scalar::Number(Numeric::Float(f64::NAN)),
        Scalar::Text(bytes),
        Scalar::Other,
    ];
    for dialect in [Dialect::Market, Dialect::Jms] {
        let expression = match Expression::parse(&text, dialect) {
            Ok(expression) => expression,
            Err(error) => {
                assert!((1..=text.chars().count() + 1).contains(&error.place), "{error}");
                continue;
            }
        };
        let negated = Expression::parse(&format!("NOT ({text})"), dialect);
        for first in 0..values.len() {
            let value_of = |number: usize| values[(first + number) % values.len()];
            let negation_holds = negated.as_ref().is_ok_and(|not| not.matches_numbered(value_of));
            assert!(!(expression.matches_numbered(value_of) && negation_holds));
        }
    }
}
