use proptest::prelude::*;
use serde_json::{Value as Json, json};

use super::*;
use crate::market::field::Field;
use crate::market::testing::{pack, unpack};
use crate::market::value::Value;
use crate::market::{DecodeError, Encoding, MAX_DEPTH, decode};

const PAYLOADS: &str = include_str!("../../../tests/cases/openmama/payloads.jsonl");
const DEFECTS: &str = include_str!("../../../tests/cases/openmama/payloads-library-defects.jsonl");
const BINARY: [Encoding; 2] = [Encoding::Qpidmsg, Encoding::Omnm];

fn cases(lines: &str) -> Vec<(Json, Vec<u8>)> {
    let cases = lines.lines().map(|line| serde_json::from_str::<Json>(line).unwrap());
    let bytes = |hex: &str| {
        (0..hex.len())
            .step_by(2)
            .map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap())
            .collect()
    };
    cases.map(|case| (case.clone(), bytes(case["hex"].as_str().unwrap()))).collect()
}

fn type_name(kind: Type) -> String {
    let names = "1 MSG 7 OPAQUE 8 STRING 9 BOOL 10 CHAR 14 I8 15 U8 16 I16 17 U16 18 I32 19 U32 20 I64 21 U64 24 F32 25 F64 26 TIME 27 PRICE";
    let name = |kind: Type| {
        names.split(' ').skip_while(|word| *word != kind.0.to_string()).nth(1).unwrap()
    };
    kind.element().map_or_else(|| name(kind).into(), |element| format!("VECTOR_{}", name(element)))
}

/// Fields in the form of the recorded cases.
fn recorded(fields: Fields<'_>, dictionary: &Dictionary) -> Json {
    let describe = |field: Field<'_>| {
        let (fid, name) = dictionary.spelling(&field);
        let name = Some(str::from_utf8(name).unwrap()).filter(|name| !name.is_empty());
        json!({"fid": fid, "name": name, "type": type_name(field.kind), "value": recorded_value(field, dictionary)})
    };
    fields.map(describe).collect()
}

fn recorded_value(field: Field<'_>, dictionary: &Dictionary) -> Json {
    let float = |value: f64| {
        if value.is_finite() {
            json!(value)
        } else {
            json!(value.to_string().replace("inf", "Infinity"))
        }
    };
    match field.value() {
        Value::Bool(value) => json!(value),
        Value::Char(value) => json!(value),
        Value::Int(value) => json!(value),
        Value::UInt(value) => json!(value),
        Value::F32(value) => float(value.into()),
        Value::F64(value) => float(value),
        Value::Price(price) => json!({"value": float(price.value), "hints": price.hints}),
        Value::Time(time) => {
            json!({"seconds": time.seconds, "microseconds": time.nanoseconds / 1000, "precision": time.precision, "hints": time.hints})
        }
        Value::String(text) => json!(str::from_utf8(text).unwrap()),
        Value::Opaque(bytes) => {
            json!(bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>())
        }
        Value::Message(fields) => recorded(fields, dictionary),
        Value::Vector(elements) => {
            elements.map(|element| recorded_value(element, dictionary)).collect()
        }
        other => panic!("{other:?} is not a MAMA value"),
    }
}

fn decoded(payload: &[u8], dictionary: &Dictionary) -> Vec<u8> {
    let mut packed = Vec::new();
    decode(payload, dictionary, &mut packed).unwrap();
    packed
}

fn encoded(packed: &[u8], encoding: Encoding, dictionary: &Dictionary) -> Vec<u8> {
    let mut payload = Vec::new();
    encoding.encode(Fields::new(packed), dictionary, &mut payload);
    payload
}

/// The payload reads as `expected`, is written back byte for byte, and crosses to the other encoding.
fn check(name: &Json, payload: &[u8], expected: &Json, dictionary: &Dictionary) {
    let packed = decoded(payload, dictionary);
    assert_eq!(&recorded(Fields::new(&packed), dictionary), expected, "{name}");
    assert_eq!(encoded(&packed, Encoding::of(payload).unwrap(), dictionary), payload, "{name}");
    for encoding in BINARY {
        assert_eq!(
            decoded(&encoded(&packed, encoding, dictionary), dictionary),
            packed,
            "{name} as {encoding:?}"
        );
    }
}

#[test]
fn the_library_s_payloads_read_as_recorded_and_are_written_back_exactly() {
    let cases = cases(PAYLOADS);
    assert_eq!(cases.len(), 97);
    for (case, payload) in cases {
        check(&case["name"], &payload, &case["fields"], &Dictionary::standard());
    }
}

#[test]
fn payloads_that_the_library_misreads_read_as_written() {
    let cases = cases(DEFECTS);
    assert_eq!(cases.len(), 5);
    for (case, payload) in cases {
        // The one exception: omnm's writer put leftover strings into the bytes themselves.
        let is_miswritten = case["name"] == "omnm_vector_string_long_then_short";
        let expected = &case[if is_miswritten { "library_reads" } else { "written" }];
        check(&case["name"], &payload, expected, &Dictionary::standard());
    }
}

/// Each field's fid and type after `json` is converted, and the JSON that it then converts back to.
fn converted(json: &Json, encoding: Encoding, dictionary: &Dictionary) -> (String, Json) {
    let packed = decoded(&encoded(&pack(json, dictionary), encoding, dictionary), dictionary);
    let types = Fields::new(&packed)
        .map(|field| format!("{}:{}", dictionary.spelling(&field).0, type_name(field.kind)));
    (types.collect::<Vec<_>>().join(" "), unpack(&packed, dictionary))
}

#[test]
fn json_takes_the_dictionary_s_types_where_they_hold_it_exactly() {
    let dictionary =
        Dictionary::parse("900|price|27\n901|time|26\n902|blob|7\n903|small|24\n904|shorts|36")
            .unwrap();
    for (json, types) in [
        (json!({"MdMsgType": "QUOTE", "MdMsgStatus": "STALE", "MdSeqNum": 8}), "1:U8 2:U8 10:U32"),
        (json!({"wBidPrice": 101.25, "wBidSize": 300, "wAskSize": 0.5}), "237:F64 238:I64 110:F64"),
        (
            json!({"MdSeqNum": 1_u64 << 40, "wBidSize": u64::MAX, "wBidPrice": i64::MAX}),
            "10:I64 238:U64 237:I64",
        ),
        (
            json!({"wPlSide": "B", "wEntryReason": "long", "wSymbol": "X"}),
            "654:CHAR 684:STRING 470:STRING",
        ),
        (
            json!({"price": 1.25, "time": "2024-01-02T03:04:05.250Z", "blob": "aGk="}),
            "900:PRICE 901:TIME 902:OPAQUE",
        ),
        (
            json!({"time": "1969-07-20T20:17:00Z", "blob": "?", "small": 0.1}),
            "901:STRING 902:STRING 903:F64",
        ),
        (
            json!({"shorts": [1, -2], "a": [1.5, null], "b": ["x"], "c": [true]}),
            "904:VECTOR_I16 0:VECTOR_F64 0:VECTOR_STRING 0:VECTOR_BOOL",
        ),
        (
            json!({"shorts": [70_000], "a": [], "b": null, "c": {"d": [{"e": 1}]}}),
            "904:VECTOR_I64 0:VECTOR_I64 0:F64 0:MSG",
        ),
    ] {
        for encoding in BINARY {
            assert_eq!(converted(&json, encoding, &dictionary), (types.into(), json.clone()));
        }
    }
}

#[test]
fn json_is_reshaped_where_openmama_could_not_read_it() {
    let dictionary = Dictionary::standard();
    for (json, types, back) in [
        (json!({"wPlPrice": 10}), "653:F64", json!({"wPlPrice": 10.0})),
        (json!({"wPriceLevels": [], "MdSeqNum": null}), "651:I32", json!({"wNumLevels": 0})),
        (
            json!({"wPlEntries": {"wEntryId": "a"}}),
            "700:VECTOR_MSG",
            json!({"wPlEntries": [{"wEntryId": "a"}]}),
        ),
        (json!({"mixed": [1, "a", [2]]}), "0:STRING", json!({"mixed": r#"[1,"a",[2]]"#})),
    ] {
        assert_eq!(converted(&json, Encoding::Qpidmsg, &dictionary), (types.into(), back));
    }
}

#[test]
fn a_price_keeps_the_places_that_it_was_written_with() {
    let dictionary = Dictionary::parse("900|p|27").unwrap();
    let packed = decoded(br#"{"p":1.250,"p":7,"p":1.5e-7}"#, &dictionary);
    let packed = decoded(&encoded(&packed, Encoding::Omnm, &dictionary), &dictionary);
    assert_eq!(
        Fields::new(&packed).map(|price| price.bytes[8]).collect::<Vec<_>>(),
        [0x23, 0x30, 0x20]
    );
}

#[test]
fn nesting_is_limited() {
    let dictionary = Dictionary::standard();
    let mut packed = Vec::new();
    for depth in 1..=MAX_DEPTH + 1 {
        let inner = std::mem::take(&mut packed);
        crate::market::field::put(
            &mut packed,
            dictionary.key(900, b"").unwrap(),
            Type::MSG,
            &inner,
        );
        for encoding in BINARY {
            let expected = if depth > MAX_DEPTH { Err(DecodeError::TooDeep) } else { Ok(encoding) };
            assert_eq!(
                decode(&encoded(&packed, encoding, &dictionary), &dictionary, &mut Vec::new()),
                expected
            );
        }
    }
}

#[test]
fn a_length_that_lies_allocates_nothing() {
    let four_billion_trues =
        b"\xc0\x13\x01\xc0\x10\x03\xa1\x00\x60\x00\x01\xf0\0\0\0\x05\xff\xff\xff\xff\x41";
    for payload in [
        [qpidmsg::PREFIX, four_billion_trues].concat(),
        [qpidmsg::PREFIX, b"\xd0\0\0\0\x04\xff\xff\xff\xff"].concat(),
        [qpidmsg::PREFIX, b"\xd0\xff\xff\xff\xff\0\0\0\0"].concat(),
        b"O\x01\0\x07\x01\0\0\xff\xff\xff\xff".to_vec(),
    ] {
        let mut packed = Vec::new();
        assert!(matches!(
            decode(&payload, &Dictionary::standard(), &mut packed),
            Err(DecodeError::Malformed { .. })
        ));
        assert_eq!(packed.capacity(), 0);
    }
}

proptest! {
    #![proptest_config(crate::seeded(2048))]
    #[test]
    fn damaged_payloads_are_refused_or_survive_a_round_trip(
        mut payload in prop::sample::select(cases(PAYLOADS).into_iter().map(|case| case.1).collect::<Vec<_>>()),
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..3),
    ) {
        fuzz(&payload[..damage[0].0.index(payload.len())]);
        damage.iter().for_each(|(place, byte)| *place.get_mut(&mut payload) = *byte);
        fuzz(&payload);
    }
}
