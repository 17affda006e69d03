//! The JSON encoding: an object keyed by field name.

mod names;
mod read;
mod write;

pub use read::{decode, is_number};
pub use write::{MemberName, close, encode, members, string};

/// Holds the reader and writer to serde_json's view of the same bytes.
#[cfg(any(test, fuzzing))]
pub fn fuzz(bytes: &[u8]) {
    use serde_json::Value;

    use super::{DecodeError, dictionary::Dictionary, field::Fields};

    static DICTIONARY: std::sync::LazyLock<Dictionary> =
        std::sync::LazyLock::new(Dictionary::standard);
    // Some of the tests' names have keys, and so can be guessed.
    for name in ["a", "b", "ab", "\"", "é"] {
        DICTIONARY.key(0, name.as_bytes()).unwrap();
    }
    let (mut packed, mut written) = (Vec::new(), Vec::new());
    let theirs = serde_json::from_slice::<serde_json::Map<String, Value>>(bytes);
    match (decode(bytes, &DICTIONARY, &mut packed), theirs) {
        (Ok(_), Ok(theirs)) => {
            encode(Fields::new(&packed), &DICTIONARY, &mut written);
            let ours: Value = serde_json::from_slice(&written).unwrap();
            // Types, statuses, sides and actions are rewritten as names on purpose.
            let text = String::from_utf8_lossy(&written);
            if !text.contains("\"Md") && !text.contains("\"w") {
                assert_eq!(ours, Value::Object(theirs));
            }
        }
        (Ok(_), Err(error)) => assert!(error.to_string().contains("out of range"), "{error}"),
        (Err(error), Ok(_)) => assert!(!matches!(error, DecodeError::Malformed { .. }), "{error}"),
        (Err(_), Err(_)) => {}
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Map, Value};

    use super::super::field::{Fields, Key, Type, put};
    use super::super::value::{Price, Time};
    use super::super::{DecodeError, MAX_DEPTH, dictionary::Dictionary};
    use super::*;

    fn rewritten(json: &str) -> Result<String, DecodeError> {
        let (dictionary, mut packed, mut out) = (Dictionary::standard(), Vec::new(), Vec::new());
        decode(json.as_bytes(), &dictionary, &mut packed)?;
        encode(Fields::new(&packed), &dictionary, &mut out);
        Ok(String::from_utf8(out).unwrap())
    }

    #[test]
    fn numbers_keep_their_text() {
        let json = r#"{"a":18446744073709551615,"b":0.10000000000000000001,"c":-1E+400,"d":1.50}"#;
        assert_eq!(rewritten(json).unwrap(), json);
    }

    #[test]
    fn codes_are_written_as_names() {
        let json = rewritten(r#" {"MdMsgType":13, "MdMsgStatus":"stale", "wPlSide":66} "#);
        assert_eq!(json.unwrap(), r#"{"MdMsgType":"QUOTE","MdMsgStatus":"STALE","wPlSide":"B"}"#);
    }

    #[test]
    fn a_text_that_packs_to_many_times_its_size_is_read_whole() {
        let json = format!(r#"{{"a":[{}[]],"b":{{}}}}"#, "[],0,{},".repeat(500));
        assert_eq!(rewritten(&json).unwrap(), json);
    }

    #[test]
    fn nesting_is_limited() {
        let nested = |depth| format!("{{\"a\":{}{}}}", "[".repeat(depth), "]".repeat(depth));
        assert!(rewritten(&nested(MAX_DEPTH)).is_ok());
        assert_eq!(rewritten(&nested(MAX_DEPTH + 1)), Err(DecodeError::TooDeep));
    }

    #[test]
    fn binary_types_have_a_json_form() {
        let (dictionary, mut packed, mut out) = (Dictionary::standard(), Vec::new(), Vec::new());
        let key = |name: &str| -> Key { dictionary.key(0, name.as_bytes()).unwrap() };
        let time = Time { seconds: 86_400, nanoseconds: 250_000_000, hints: 3, precision: 3 };
        time.put(&mut packed, key("t"));
        Price { value: 1.25, hints: 34 }.put(&mut packed, key("p"));
        put(&mut packed, key("o"), Type::OPAQUE, b"hi");
        put(&mut packed, key("n"), Type::F64, &f64::NAN.to_le_bytes());
        put(&mut packed, dictionary.key(9999, b"").unwrap(), Type::CHAR, &[0xe9]);
        encode(Fields::new(&packed), &dictionary, &mut out);
        let expected =
            r#"{"t":"1970-01-02T00:00:00.250Z","p":1.25,"o":"aGk=","n":null,"9999":"é"}"#;
        assert_eq!(String::from_utf8(out).unwrap(), expected);
    }

    fn object() -> impl Strategy<Value = Value> {
        let object_of = |values| {
            prop::collection::vec(("[ab]|[a-c\"é\n]{0,20}", values), 0..5)
                .prop_map(|fields| Value::Object(Map::from_iter(fields)))
        };
        let leaf = prop_oneof![
            Just(Value::Null),
            any::<bool>().prop_map(Value::from),
            any::<i64>().prop_map(Value::from),
            any::<f64>().prop_map(Value::from),
            "(?s).{0,20}|x{28,36}|x{250,260}".prop_map(Value::from),
        ];
        let value = leaf.prop_recursive(3, 16, 4, move |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
                object_of(inner)
            ]
        });
        object_of(value.boxed())
    }

    proptest! {
        #![proptest_config(crate::seeded(512))]
        #[test]
        fn a_number_of_any_shape_is_read_as_serde_json_reads_it(
            number in r"-?(0|[0-9]{0,2}|1[0-9]{10,17})(\.[0-9]{0,4}){0,2}([eE][+-]?[0-9]?)?",
        ) {
            fuzz(format!(r#"{{"a":{number},"b":{number}}}"#).as_bytes());
        }

        #[test]
        fn reads_what_serde_json_reads_and_nothing_else(
            object in object(),
            pretty: bool,
            at: prop::sample::Index,
            byte in prop::sample::select(&b"\"\\,:{}[]0-.eu \x01\xff"[..]),
        ) {
            let mut json = if pretty { format!("{object:#}") } else { object.to_string() }.into_bytes();
            // The second reading goes by the names that the first one learnt.
            fuzz(&json);
            fuzz(&json);
            let at = at.index(json.len());
            fuzz(&json[..at]);
            json[at] = byte;
            fuzz(&json);
        }
    }
}
