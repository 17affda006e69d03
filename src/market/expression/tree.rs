//! A parsed expression, and what can be wrong with its text.

use std::cmp::Ordering;

use super::like::Like;
use super::number::{Numeric, Operator};

/// How an expression does its arithmetic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// Decimals are exact, and division is floating-point.
    Market,
    /// As in Java: a decimal literal is a double, and one integer divides another to an integer.
    /// A blank selector matches everything.
    Jms,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{cause} at character {place}")]
pub struct ExpressionError {
    pub cause: String,
    /// Counted in characters, from 1.
    pub place: usize,
}

impl ExpressionError {
    /// An error at byte `offset` of `text`.
    pub(super) fn new(cause: impl Into<String>, text: &str, offset: usize) -> Self {
        let before = text.char_indices().take_while(|&(at, _)| at < offset);
        Self { cause: cause.into(), place: before.count() + 1 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Comparison {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
}

impl Comparison {
    pub fn is_ordering(self) -> bool {
        !matches!(self, Self::Equal | Self::NotEqual)
    }

    /// `None` is the order of a NaN, which differs from everything.
    #[inline]
    pub fn accepts(self, order: Option<Ordering>) -> bool {
        let Some(order) = order else { return self == Self::NotEqual };
        match self {
            Self::Equal => order.is_eq(),
            Self::NotEqual => order.is_ne(),
            Self::Less => order.is_lt(),
            Self::LessOrEqual => order.is_le(),
            Self::Greater => order.is_gt(),
            Self::GreaterOrEqual => order.is_ge(),
        }
    }
}

/// A name is its place in the expression's list of names. Chains of one precedence are lists, so
/// that only brackets, signs and `NOT` make the tree deeper.
#[derive(Debug)]
pub enum Node {
    Bool(bool),
    Number(Numeric),
    Text(Box<str>),
    Name(usize),
    /// The first operand, then each operator with its right operand.
    Arithmetic(Box<Node>, Vec<(Operator, Node)>),
    Compare(Comparison, Box<[Node; 2]>),
    /// The usual comparison, of a name with a number, which needs no further node.
    Threshold(usize, Comparison, Numeric),
    /// The value, the lower bound and the upper bound.
    Between {
        negated: bool,
        operands: Box<[Node; 3]>,
    },
    /// The strings are sorted.
    In(usize, Vec<Box<str>>),
    Like(usize, Box<Like>),
    IsNull(usize),
    Not(Box<Node>),
    And(Vec<Node>),
    Or(Vec<Node>),
}
