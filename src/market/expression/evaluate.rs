//! Testing a tree, in SQL's three-valued logic. `None` is unknown.

use super::number::Numeric;
use super::scalar::Scalar;
use super::tree::{Comparison, Node};

impl Node {
    /// Inlined so that the usual comparison costs no call, alone or among others.
    #[inline(always)]
    pub(super) fn truth<'a>(&self, value_of: &impl Fn(usize) -> Scalar<'a>) -> Option<bool> {
        match self {
            Self::Threshold(name, comparison, bound) => match value_of(*name) {
                Scalar::Number(value) => Some(comparison.accepts(value.compare(bound))),
                Scalar::Null => None,
                _ => Some(false),
            },
            _ => self.truth_of_any(value_of),
        }
    }

    fn truth_of_any<'a>(&self, value_of: &impl Fn(usize) -> Scalar<'a>) -> Option<bool> {
        match self {
            Self::And(all) => decide(false, all.iter().map(|node| node.truth(value_of))),
            Self::Or(any) => decide(true, any.iter().map(|node| node.truth(value_of))),
            Self::Not(inner) => inner.truth(value_of).map(|truth| !truth),
            Self::Threshold(..) => self.truth(value_of),
            Self::Compare(comparison, operands) => {
                compare(operands[0].value(value_of), *comparison, operands[1].value(value_of))
            }
            Self::Between { negated, operands } => {
                let [value, low, high] = operands.each_ref().map(|node| node.value(value_of));
                let tests = match negated {
                    false => [(Comparison::GreaterOrEqual, low), (Comparison::LessOrEqual, high)],
                    true => [(Comparison::Less, low), (Comparison::Greater, high)],
                };
                decide(*negated, tests.into_iter().map(|(test, bound)| compare(value, test, bound)))
            }
            Self::In(name, strings) => test_text(value_of(*name), |text| {
                strings.binary_search_by(|string| string.as_bytes().cmp(text)).is_ok()
            }),
            Self::Like(name, like) => test_text(value_of(*name), |text| like.matches(text)),
            Self::IsNull(name) => Some(matches!(value_of(*name), Scalar::Null)),
            Self::Bool(_)
            | Self::Name(_)
            | Self::Number(_)
            | Self::Text(_)
            | Self::Arithmetic(..) => match self.value(value_of) {
                Scalar::Bool(truth) => Some(truth),
                _ => None,
            },
        }
    }

    #[inline]
    fn value<'s, 'a: 's>(&'s self, value_of: &impl Fn(usize) -> Scalar<'a>) -> Scalar<'s> {
        match self {
            Self::Name(name) => value_of(*name),
            Self::Bool(truth) => Scalar::Bool(*truth),
            Self::Number(number) => Scalar::Number(*number),
            Self::Text(text) => Scalar::Text(text.as_bytes()),
            Self::Arithmetic(..) => self.number(value_of).map_or(Scalar::Null, Scalar::Number),
            _ => self.truth_of_any(value_of).map_or(Scalar::Null, Scalar::Bool),
        }
    }

    /// Arithmetic on anything but numbers is unknown.
    fn number<'a>(&self, value_of: &impl Fn(usize) -> Scalar<'a>) -> Option<Numeric> {
        let operand = |node: &Self| match node.value(value_of) {
            Scalar::Number(number) => Some(number),
            _ => None,
        };
        let Self::Arithmetic(first, rest) = self else { return operand(self) };
        let mut result = operand(first)?;
        for (operator, right) in rest {
            result = result.apply(*operator, operand(right)?)?;
        }
        Some(result)
    }
}

/// AND, for which one false is `decisive`, or OR, for which one true is.
#[inline(always)]
fn decide(decisive: bool, truths: impl Iterator<Item = Option<bool>>) -> Option<bool> {
    let mut result = Some(!decisive);
    for truth in truths {
        match truth {
            Some(truth) if truth == decisive => return Some(decisive),
            Some(_) => {}
            None => result = None,
        }
    }
    result
}

/// Values of different types are neither equal nor unequal, and only numbers have an order.
#[inline]
fn compare(left: Scalar<'_>, comparison: Comparison, right: Scalar<'_>) -> Option<bool> {
    let equal = match (left, right) {
        (Scalar::Null, _) | (_, Scalar::Null) => return None,
        (Scalar::Number(left), Scalar::Number(right)) => {
            return Some(comparison.accepts(left.compare(&right)));
        }
        (Scalar::Text(left), Scalar::Text(right)) => left == right,
        (Scalar::Bool(left), Scalar::Bool(right)) => left == right,
        _ => return Some(false),
    };
    Some(comparison == if equal { Comparison::Equal } else { Comparison::NotEqual })
}

fn test_text(value: Scalar<'_>, test: impl FnOnce(&[u8]) -> bool) -> Option<bool> {
    match value {
        Scalar::Null => None,
        Scalar::Text(text) => Some(test(text)),
        _ => Some(false),
    }
}
