use proptest::prelude::*;
use serde_json::{Value, json};

use super::like::Like;
use super::parse::{MAX_LEN, MAX_NESTING};
use super::*;
use crate::market::dictionary::Dictionary;
use crate::market::field::Fields;

/// True, false or unknown, on the fields of a JSON message.
fn truth_in(dialect: Dialect, text: &str, message: &str) -> Option<bool> {
    static DICTIONARY: std::sync::LazyLock<Dictionary> =
        std::sync::LazyLock::new(Dictionary::standard);
    let members: std::collections::BTreeMap<String, Box<serde_json::value::RawValue>> =
        serde_json::from_str(message).unwrap();
    let packed = members.iter().map(|(name, value)| {
        let mut packed = Vec::new();
        let alone = format!("{{{name:?}:{value}}}");
        crate::market::decode(alone.as_bytes(), &DICTIONARY, &mut packed).unwrap();
        (name.as_str(), packed)
    });
    let packed: std::collections::BTreeMap<&str, Vec<u8>> = packed.collect();
    let field = |name: &str| Fields::new(packed.get(name)?).next();
    let holds = |text: &str| {
        let expression = Expression::parse(text, dialect).unwrap_or_else(|e| panic!("{text}: {e}"));
        let value_of = |name: &str| field(name).map_or(Scalar::Null, |f| Scalar::of_field(&f));
        let holds = expression.matches(value_of);
        if let Some(bound) = expression.bound().filter(|_| holds) {
            let value = bound.term.value(|number| value_of(&expression.names()[number]));
            assert!(!bound.excludes(Bound::measure(value)), "{text} is true out of its bound");
        }
        holds
    };
    let (yes, no) = (holds(text), holds(&format!("NOT ({text})")));
    (yes != no).then_some(yes)
}

#[test]
fn a_bound_excludes_only_what_cannot_match() {
    let excluded = |text| {
        let bound = Expression::parse(text, Dialect::Market).unwrap().bound()?;
        Some([1.0, 2.0, 3.0, f64::NAN].map(|value| bound.excludes(value)))
    };
    assert_eq!(excluded("a > 2"), Some([true, false, false, true]));
    assert_eq!(excluded("b LIKE 'x' AND a - c <= 2"), Some([false, false, true, true]));
    assert_eq!(excluded("a BETWEEN 2 AND 2.5"), Some([true, false, true, true]));
    for text in ["a <> 2", "NOT a > 2", "a > 2 OR a < 0", "a NOT BETWEEN 2 AND 3", "a * 2 > 2"] {
        assert_eq!(excluded(text), None, "{text}");
    }
}

#[test]
fn the_rules_of_selectors() {
    let message =
        r#"{"n":17,"s":"it's","t":true,"none":null,"list":[1],"MdMsgType":14,"é$":"lose"}"#;
    let cases = [
        ("n between 15 And 19 and not n NOT BETWEEN 17 AND 17", Some(true)),
        ("s = 'it''s' AND s IN ('z', 'it''s', 'a') AND s <> 'IT''S'", Some(true)),
        ("é$ LIKE 'l_se' AND é$ NOT LIKE 'l\\_se' ESCAPE '\\'", Some(true)),
        ("n = 0x11 AND n = 021 AND n = 17L AND n = 1.7E1 AND n = 17. AND n = 17f", Some(true)),
        ("2 + 3 * 5 = n AND -n = 1 - 9 - 9 AND - - n = +n AND n > .5e+1", Some(true)),
        ("t AND t = TRUE AND (n > 1) = t AND MdMsgType = 'TRADE'", Some(true)),
        ("none IS NULL AND absent IS NULL AND N IS NULL AND list IS NOT NULL", Some(true)),
        ("t OR t AND FALSE", Some(true)),
        ("n = '17' OR n <> '17' OR s > 1 OR s < s OR list = list OR n LIKE '%'", Some(false)),
        ("s BETWEEN 1 AND 2 OR s NOT BETWEEN 1 AND 2", Some(false)),
        ("absent = 1 AND FALSE", Some(false)),
        ("absent = 1 OR TRUE", Some(true)),
        ("absent = 1 OR FALSE", None),
        ("absent + 1 > 0", None),
        ("absent NOT IN ('a')", None),
        ("absent NOT LIKE 'a'", None),
        ("n", None),
    ];
    for (text, expected) in cases {
        for dialect in [Dialect::Market, Dialect::Jms] {
            assert_eq!(truth_in(dialect, text, message), expected, "{text}");
        }
    }
}

#[test]
fn integers_and_decimals_are_exact() {
    let message = r#"{"id":9007199254740993,"top":18446744073709551615,"bid":101.2,"ask":101.30,
        "long":0.10000000000000000001,"huge":1e300}"#;
    for text in [
        "id > 9007199254740992 AND id > 9007199254740992.5 AND id = 9007199254740993.0",
        "id > 9007199254740992 / 1 AND id - 1 = 9007199254740992 / 1",
        "top > 18446744073709551614 AND top > -9223372036854775808 AND top * top > top",
        "ask - bid = 0.1 AND bid * 3 = 303.6 AND ask = 101.3 AND long > 0.1",
        "huge > top AND huge = 1E300 AND 1 / 10 = 0.1 AND top > 1e-38",
    ] {
        assert_eq!(truth_in(Dialect::Market, text, message), Some(true), "{text}");
    }
    let spread = Expression::parse("ask - bid = 0.1", Dialect::Market).unwrap();
    let double = |name: &str| Numeric::decimal(if name == "ask" { 101.3 } else { 101.2 });
    assert!(spread.matches(|name| Scalar::Number(double(name))));
}

#[test]
fn only_jms_divides_to_an_integer() {
    let truth = |dialect, text| truth_in(dialect, text, r#"{"n":-7}"#);
    assert_eq!(truth(Dialect::Market, "n / 2 = -3.5 AND 1 / 0 > 9"), Some(true));
    assert_eq!(truth(Dialect::Jms, "n / 2 = -3 AND n / 2.0 = -3.5"), Some(true));
    assert_eq!(truth(Dialect::Jms, "n / 0 = 1"), None);
    assert!(Expression::parse(" ", Dialect::Jms).unwrap().matches(|_| Scalar::Null));
}

#[test]
fn a_bad_expression_is_refused_with_its_place() {
    let deep = format!("{}a", "(".repeat(MAX_NESTING + 1));
    let long = format!("a{}", " ".repeat(MAX_LEN));
    let cases = [
        ("", 1),
        ("é >", 4),
        ("a = 'b", 5),
        ("a != 1", 3),
        ("a == 1", 4),
        ("a = NULL", 5),
        ("a > 'b'", 5),
        ("a + 1", 1),
        ("a AND 1", 7),
        ("a b", 3),
        ("(a", 3),
        ("a IN (1)", 7),
        ("1 LIKE 'a'", 1),
        ("a LIKE 'b' ESCAPE 'xy'", 19),
        ("a LIKE 'b!' ESCAPE '!'", 8),
        ("a = 09", 5),
        ("a = 1e999", 5),
        ("a = 1 = 2", 7),
        ("a NOT", 6),
        (&deep, MAX_NESTING + 1),
        (&long, MAX_LEN + 1),
    ];
    for (text, place) in cases {
        let error = Expression::parse(text, Dialect::Market).expect_err(text);
        assert_eq!(error.place, place, "{text}: {error}");
    }
}

#[test]
fn the_longest_and_deepest_expressions_fit_the_stack() {
    let chain = format!("0 < 1{}", "+1".repeat(MAX_LEN / 2 - 8));
    let nested = format!("{}TRUE{}", "(".repeat(MAX_NESTING - 2), ")".repeat(MAX_NESTING - 2));
    assert_eq!(truth_in(Dialect::Market, &chain, "{}"), Some(true));
    assert_eq!(truth_in(Dialect::Market, &nested, "{}"), Some(true));
}

#[test]
fn a_pattern_that_defeats_backtracking_is_answered() {
    let like = Like::new(&format!("{}b", "%a".repeat(200)), None).unwrap();
    assert!(!like.matches(&[b'a'; 20_000]));
    assert!(like.matches(&[&[b'a'; 200][..], b"b"].concat()));
    assert!(!like.matches(&[&[b'a'; 199][..], b"b"].concat()));
}

fn plainly_like(pattern: &[char], text: &[char]) -> bool {
    match (pattern, text) {
        ([], _) => text.is_empty(),
        (['%', rest @ ..], _) => (0..=text.len()).any(|skip| plainly_like(rest, &text[skip..])),
        ([first, rest @ ..], [next, text @ ..]) => {
            (*first == '_' || first == next) && plainly_like(rest, text)
        }
        _ => false,
    }
}

/// An expression's text, with the value that a plain interpreter gives it on [`message`].
type Interpreted = (String, Value);

fn message() -> Value {
    json!({"a": 3, "b": -2, "c": 0.25, "s": "xé", "t": true})
}

fn name() -> impl Strategy<Value = Interpreted> {
    "[abcstz]".prop_map(|name| (name.clone(), message()[&name].clone()))
}

/// Quarters and their sums and products are doubles exactly, so the model can use doubles.
fn arithmetic() -> impl Strategy<Value = Interpreted> {
    let literal = (-12..12).prop_map(|quarters| f64::from(quarters) / 4.0);
    let leaf = prop_oneof![name(), literal.prop_map(|value| (value.to_string(), json!(value)))];
    leaf.prop_recursive(3, 6, 2, |inner| {
        (inner.clone(), "[-+*]", inner).prop_map(|(left, operator, right)| {
            let result = left.1.as_f64().zip(right.1.as_f64()).map(|(a, b)| match &*operator {
                "+" => a + b,
                "-" => a - b,
                _ => a * b,
            });
            (format!("({} {operator} {})", left.0, right.0), json!(result))
        })
    })
}

fn plainly_compare(left: &Value, operator: &str, right: &Value) -> Value {
    if left.is_null() || right.is_null() {
        return Value::Null;
    }
    let same_type = std::mem::discriminant(left) == std::mem::discriminant(right);
    json!(match (left.as_f64().zip(right.as_f64()), operator) {
        (Some((a, b)), _) => {
            let sign = if a < b {
                '<'
            } else if a > b {
                '>'
            } else {
                '='
            };
            operator.contains(sign)
        }
        (None, "=") => left == right,
        (None, "<>") => same_type && left != right,
        (None, _) => false,
    })
}

/// With false, unknown and true as 0, 1 and 2, AND is the least and OR the greatest.
fn plainly_join(left: &Value, word: &str, right: &Value) -> Value {
    let rank = |value: &Value| value.as_bool().map_or(1, |truth| 2 * usize::from(truth));
    let pick = if word == "AND" { usize::min } else { usize::max };
    json!([Some(false), None, Some(true)][pick(rank(left), rank(right))])
}

fn condition() -> impl Strategy<Value = Interpreted> {
    let comparison = (arithmetic(), "=|<>|<|<=|>|>=", arithmetic()).prop_map(|(a, operator, b)| {
        (format!("{} {operator} {}", a.0, b.0), plainly_compare(&a.1, &operator, &b.1))
    });
    let between = (arithmetic(), arithmetic(), arithmetic()).prop_map(|(a, low, high)| {
        let (above, below) =
            (plainly_compare(&a.1, ">=", &low.1), plainly_compare(&a.1, "<=", &high.1));
        (format!("{} BETWEEN {} AND {}", a.0, low.0, high.0), plainly_join(&above, "AND", &below))
    });
    let among = (name(), "xé|y").prop_map(|(name, string)| {
        (format!("{} IN ('z', '{string}')", name.0), plainly_compare(&name.1, "=", &json!(string)))
    });
    let is_null = name().prop_map(|name| (format!("{} IS NULL", name.0), json!(name.1.is_null())));
    prop_oneof![comparison, between, among, is_null, name()].prop_recursive(3, 8, 2, |inner| {
        let negated =
            inner.clone().prop_map(|a| (format!("NOT {}", a.0), json!(a.1.as_bool().map(|t| !t))));
        let joined = (inner.clone(), "AND|OR", inner).prop_map(|(a, word, b)| {
            (format!("({} {word} {})", a.0, b.0), plainly_join(&a.1, &word, &b.1))
        });
        prop_oneof![negated, joined]
    })
}

proptest! {
    #![proptest_config(crate::seeded(512))]
    #[test]
    fn the_engine_agrees_with_a_plain_interpreter((text, expected) in condition()) {
        let message = message().to_string();
        prop_assert_eq!(truth_in(Dialect::Market, &text, &message), expected.as_bool());
        prop_assert_eq!(truth_in(Dialect::Jms, &text, &message), expected.as_bool());
    }

    #[test]
    fn like_agrees_with_backtracking(pattern in "[aé€%_]{0,5}", text in "[aéè€]{0,4}") {
        let characters = |text: &str| text.chars().collect::<Vec<_>>();
        let expected = plainly_like(&characters(&pattern), &characters(&text));
        prop_assert_eq!(Like::new(&pattern, None).unwrap().matches(text.as_bytes()), expected);
    }

    #[test]
    fn any_text_is_read_or_refused(
        text in r"(a|b|'%?'?|[0-9.]{1,3}[eLx]?| NOT | AND | IN | LIKE | IS NULL|[-+*/()=<>,]|.){0,7}",
    ) {
        fuzz(text.as_bytes());
    }
}
