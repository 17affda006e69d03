//! A range that a value must lie in for an expression to be true. A scanner rejects most changes
//! by that alone, without testing the expression.

use super::number::{Numeric, Operator};
use super::scalar::Scalar;
use super::tree::{Comparison, Node};

/// A name, or two with an operator between them, such as a spread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Term {
    first: usize,
    second: Option<(Operator, usize)>,
}

/// Both ends are inside. Rounding to doubles keeps the order of numbers, so a value whose double
/// is outside is outside itself.
#[derive(Clone, Copy, Debug)]
pub struct Bound {
    pub term: Term,
    low: f64,
    high: f64,
}

impl Term {
    fn of(node: &Node) -> Option<Self> {
        match node {
            &Node::Name(first) => Some(Self { first, second: None }),
            Node::Arithmetic(first, rest) => match (&**first, &rest[..]) {
                (&Node::Name(first), &[(operator, Node::Name(second))]) => {
                    Some(Self { first, second: Some((operator, second)) })
                }
                _ => None,
            },
            _ => None,
        }
    }

    /// The same for equal terms of any two expressions. For a lone name it is that name.
    pub fn spelling(self, names: &[Box<str>]) -> String {
        let first = &names[self.first];
        match self.second {
            Some((operator, second)) => format!("{first} {operator:?} {}", names[second]),
            None => first.to_string(),
        }
    }

    pub fn value<'a>(self, value_of: impl Fn(usize) -> Scalar<'a>) -> Scalar<'a> {
        let first = value_of(self.first);
        let Some((operator, second)) = self.second else { return first };
        match (first, value_of(second)) {
            (Scalar::Number(first), Scalar::Number(second)) => {
                first.apply(operator, second).map_or(Scalar::Null, Scalar::Number)
            }
            _ => Scalar::Null,
        }
    }
}

impl Bound {
    pub(super) fn of(node: &Node) -> Option<Self> {
        match node {
            Node::And(all) => all.iter().find_map(Self::of),
            &Node::Threshold(first, comparison, number) => {
                Self::of_comparison(Term { first, second: None }, comparison, number)
            }
            Node::Compare(comparison, operands) => match &**operands {
                [term, Node::Number(number)] => {
                    Self::of_comparison(Term::of(term)?, *comparison, *number)
                }
                _ => None,
            },
            Node::Between { negated: false, operands } => match &**operands {
                [term, Node::Number(low), Node::Number(high)] => {
                    Some(Self { term: Term::of(term)?, low: low.to_f64(), high: high.to_f64() })
                }
                _ => None,
            },
            _ => None,
        }
    }

    fn of_comparison(term: Term, comparison: Comparison, number: Numeric) -> Option<Self> {
        let number = number.to_f64();
        let (low, high) = match comparison {
            Comparison::Equal => (number, number),
            Comparison::Less | Comparison::LessOrEqual => (f64::NEG_INFINITY, number),
            Comparison::Greater | Comparison::GreaterOrEqual => (number, f64::INFINITY),
            Comparison::NotEqual => return None,
        };
        Some(Self { term, low, high })
    }

    /// A value as [`Self::excludes`] takes it: NaN, which is in no range, if it is no number.
    pub fn measure(value: Scalar<'_>) -> f64 {
        if let Scalar::Number(number) = value { number.to_f64() } else { f64::NAN }
    }

    /// Whether the expression cannot be true while its term has this value.
    #[inline]
    pub fn excludes(&self, value: f64) -> bool {
        !(self.low..=self.high).contains(&value)
    }
}
