//! From text to a tree, by recursive descent.
//!
//! ```text
//! any        = all { OR all }
//! all        = negation { AND negation }
//! negation   = NOT negation | comparison
//! comparison = sum [ (= | <> | < | <= | > | >=) sum | [NOT] BETWEEN sum AND sum ]
//!            | name IS [NOT] NULL | name [NOT] IN ( string { , string } )
//!            | name [NOT] LIKE string [ ESCAPE string ]
//! sum        = product { (+ | -) product }
//! product    = signed { (* | /) signed }
//! signed     = (+ | -) signed | ( any ) | name | number | string | TRUE | FALSE
//! ```

use indexmap::IndexSet;

use super::like::Like;
use super::number::{Numeric, Operator};
use super::token::{self, Token};
use super::tree::{Comparison, Dialect, ExpressionError, Node};

/// Bytes in an expression.
pub const MAX_LEN: usize = 16 * 1024;
/// Brackets, signs and `NOT`s inside one another.
pub const MAX_NESTING: usize = 64;

const COMPARISONS: [(&str, Comparison); 6] = [
    ("=", Comparison::Equal),
    ("<>", Comparison::NotEqual),
    ("<", Comparison::Less),
    ("<=", Comparison::LessOrEqual),
    (">", Comparison::Greater),
    (">=", Comparison::GreaterOrEqual),
];

type Parsed<T = Node> = Result<T, ExpressionError>;

/// The tree, and the names that it numbers.
pub fn parse(text: &str, dialect: Dialect) -> Parsed<(Node, Vec<Box<str>>)> {
    if text.len() > MAX_LEN {
        let cause = format!("the expression passes {MAX_LEN} bytes");
        return Err(ExpressionError::new(cause, text, MAX_LEN));
    }
    if dialect == Dialect::Jms && text.trim_ascii().is_empty() {
        return Ok((Node::Bool(true), Vec::new()));
    }
    let tokens = token::split(text, dialect)?;
    let mut parser = Parser { text, dialect, tokens, next: 0, nesting: 0, names: IndexSet::new() };
    let root = parser.any()?;
    if !matches!(parser.peek(), Token::End) {
        return Err(parser.error("expected AND, OR or the end", parser.next));
    }
    parser.check(&root, Kind::Condition, 0)?;
    Ok((root, parser.names.into_iter().map(Box::from).collect()))
}

/// What a part of an expression gives, as far as its text tells.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Condition,
    Number,
    Text,
}

/// `None` for a name, which may stand for anything.
fn kind_of(node: &Node) -> Option<Kind> {
    match node {
        Node::Name(_) => None,
        Node::Text(_) => Some(Kind::Text),
        Node::Number(_) | Node::Arithmetic(..) => Some(Kind::Number),
        _ => Some(Kind::Condition),
    }
}

struct Parser<'a> {
    text: &'a str,
    dialect: Dialect,
    tokens: Vec<(Token<'a>, usize)>,
    /// The next token. It never passes the end, which nothing takes.
    next: usize,
    nesting: usize,
    names: IndexSet<&'a str>,
}

impl<'a> Parser<'a> {
    fn peek(&self) -> &Token<'a> {
        &self.tokens[self.next].0
    }

    fn error(&self, cause: impl Into<String>, token: usize) -> ExpressionError {
        ExpressionError::new(cause, self.text, self.tokens[token].1)
    }

    /// Takes the next token if it is `word`.
    fn take(&mut self, word: &str) -> bool {
        let found = matches!(self.peek(), Token::Fixed(fixed) if *fixed == word);
        self.next += usize::from(found);
        found
    }

    /// Takes the next token if it is among `choices`, and returns what it means.
    fn take_one_of<T: Copy>(&mut self, choices: &[(&str, T)]) -> Option<T> {
        choices.iter().find(|(word, _)| self.take(word)).map(|&(_, meaning)| meaning)
    }

    fn expect(&mut self, word: &str) -> Parsed<()> {
        if self.take(word) {
            Ok(())
        } else {
            Err(self.error(format!("expected {word}"), self.next))
        }
    }

    fn string(&mut self) -> Parsed<String> {
        let Token::Text(text) = self.peek().clone() else {
            return Err(self.error("expected a string in single quotes", self.next));
        };
        self.next += 1;
        Ok(text)
    }

    /// Refuses a `node`, which starts at the token `start`, that cannot be of the `wanted` kind.
    fn check(&self, node: &Node, wanted: Kind, start: usize) -> Parsed<()> {
        match wanted {
            _ if kind_of(node).is_none_or(|kind| kind == wanted) => Ok(()),
            Kind::Condition => Err(self.error("expected a condition", start)),
            _ => Err(self.error("expected a number", start)),
        }
    }

    fn checked(&mut self, rule: fn(&mut Self) -> Parsed, wanted: Kind) -> Parsed {
        let start = self.next;
        let node = rule(self)?;
        self.check(&node, wanted, start)?;
        Ok(node)
    }

    fn nested(&mut self, rule: impl FnOnce(&mut Self) -> Parsed) -> Parsed {
        if self.nesting == MAX_NESTING {
            return Err(self.error(format!("nested more than {MAX_NESTING} deep"), self.next - 1));
        }
        self.nesting += 1;
        let node = rule(self);
        self.nesting -= 1;
        node
    }

    fn any(&mut self) -> Parsed {
        self.joined("OR", Self::all, Node::Or)
    }

    fn all(&mut self) -> Parsed {
        self.joined("AND", Self::negation, Node::And)
    }

    fn joined(
        &mut self,
        word: &str,
        rule: fn(&mut Self) -> Parsed,
        join: fn(Vec<Node>) -> Node,
    ) -> Parsed {
        let start = self.next;
        let first = rule(self)?;
        let mut rest = Vec::new();
        while self.take(word) {
            self.check(&first, Kind::Condition, start)?;
            rest.push(self.checked(rule, Kind::Condition)?);
        }
        Ok(if rest.is_empty() { first } else { join([first].into_iter().chain(rest).collect()) })
    }

    fn negation(&mut self) -> Parsed {
        if !self.take("NOT") {
            return self.comparison();
        }
        let inner = self.nested(|parser| parser.checked(Self::negation, Kind::Condition))?;
        Ok(Node::Not(Box::new(inner)))
    }

    fn comparison(&mut self) -> Parsed {
        let start = self.next;
        let left = self.sum()?;
        if let Some(comparison) = self.take_one_of(&COMPARISONS) {
            return self.compared(left, comparison, start);
        }
        let is_null_test = self.take("IS");
        let negated = self.take("NOT");
        let name = match left {
            Node::Name(name) => Ok(name),
            _ => Err(self.error("expected a name", start)),
        };
        let test = if is_null_test {
            self.expect("NULL")?;
            Node::IsNull(name?)
        } else if self.take("IN") {
            Node::In(name?, self.strings()?)
        } else if self.take("LIKE") {
            Node::Like(name?, Box::new(self.pattern()?))
        } else if self.take("BETWEEN") {
            self.check(&left, Kind::Number, start)?;
            let low = self.checked(Self::sum, Kind::Number)?;
            self.expect("AND")?;
            let high = self.checked(Self::sum, Kind::Number)?;
            return Ok(Node::Between { negated, operands: Box::new([left, low, high]) });
        } else if negated {
            return Err(self.error("expected BETWEEN, IN or LIKE", self.next));
        } else {
            return Ok(left);
        };
        Ok(if negated { Node::Not(Box::new(test)) } else { test })
    }

    fn compared(&mut self, left: Node, comparison: Comparison, start: usize) -> Parsed {
        let right = if comparison.is_ordering() {
            self.check(&left, Kind::Number, start)?;
            self.checked(Self::sum, Kind::Number)?
        } else {
            self.sum()?
        };
        Ok(match (left, right) {
            (Node::Name(name), Node::Number(number)) => Node::Threshold(name, comparison, number),
            (left, right) => Node::Compare(comparison, Box::new([left, right])),
        })
    }

    fn strings(&mut self) -> Parsed<Vec<Box<str>>> {
        self.expect("(")?;
        let mut strings = vec![self.string()?.into_boxed_str()];
        while self.take(",") {
            strings.push(self.string()?.into());
        }
        self.expect(")")?;
        strings.sort_unstable();
        Ok(strings)
    }

    fn pattern(&mut self) -> Parsed<Like> {
        let start = self.next;
        let pattern = self.string()?;
        let mut escape = None;
        if self.take("ESCAPE") {
            let character = self.string()?.parse();
            escape = Some(character.map_err(|_| self.error("expected one character", start + 2))?);
        }
        Like::new(&pattern, escape).map_err(|cause| self.error(cause, start))
    }

    fn sum(&mut self) -> Parsed {
        self.arithmetic([("+", Operator::Add), ("-", Operator::Subtract)], Self::product)
    }

    fn product(&mut self) -> Parsed {
        let divide = match self.dialect {
            Dialect::Market => Operator::Divide,
            Dialect::Jms => Operator::DivideWhole,
        };
        self.arithmetic([("*", Operator::Multiply), ("/", divide)], Self::signed)
    }

    fn arithmetic(
        &mut self,
        operators: [(&str, Operator); 2],
        rule: fn(&mut Self) -> Parsed,
    ) -> Parsed {
        let start = self.next;
        let first = rule(self)?;
        let mut rest = Vec::new();
        while let Some(operator) = self.take_one_of(&operators) {
            self.check(&first, Kind::Number, start)?;
            rest.push((operator, self.checked(rule, Kind::Number)?));
        }
        Ok(if rest.is_empty() { first } else { Node::Arithmetic(Box::new(first), rest) })
    }

    fn signed(&mut self) -> Parsed {
        let Some(sign) = self.take_one_of(&[("+", 1_i64), ("-", -1)]) else {
            return self.operand();
        };
        let sign = Numeric::from(sign);
        let inner = self.nested(|parser| parser.checked(Self::signed, Kind::Number))?;
        if let Node::Number(number) = inner
            && let Some(signed) = number.apply(Operator::Multiply, sign)
        {
            return Ok(Node::Number(signed));
        }
        Ok(Node::Arithmetic(Box::new(inner), vec![(Operator::Multiply, Node::Number(sign))]))
    }

    fn operand(&mut self) -> Parsed {
        if self.take("(") {
            let inner = self.nested(Self::any)?;
            self.expect(")")?;
            return Ok(inner);
        }
        let node = match self.peek().clone() {
            Token::Fixed("TRUE") => Node::Bool(true),
            Token::Fixed("FALSE") => Node::Bool(false),
            Token::Number(number) => Node::Number(number),
            Token::Text(text) => Node::Text(text.into()),
            Token::Name(name) => Node::Name(self.names.insert_full(name).0),
            Token::Fixed("NULL") => {
                return Err(self.error("expected IS NULL or IS NOT NULL for the NULL", self.next));
            }
            Token::Fixed(_) | Token::End => {
                return Err(self.error("expected a name or a value", self.next));
            }
        };
        self.next += 1;
        Ok(node)
    }
}
