//! `tickwell export`, and replaying what it wrote.

use std::collections::BTreeMap;
use std::time::Instant;

use super::*;
use crate::clients::python;
use crate::support::{Process, repository};

fn export(broker: &Broker, name: &str, more: &[&str]) -> String {
    let file = broker.dir().join(name).to_str().unwrap().to_owned();
    broker.run(&[&["export", "md.q.>", &file], more].concat()).success();
    file
}

/// What DuckDB and pandas make of a file, with the result of `sql` on it.
fn read(broker: &Broker, file: &str, sql: &str) -> Value {
    let mut reader = python("tests/it/history/read_parquet.py");
    let printed =
        Process::spawn(reader.current_dir(broker.dir()).args([file, sql])).finish().success();
    serde_json::from_str(&printed).unwrap()
}

#[test]
fn duckdb_and_pandas_read_a_typed_column_for_each_field_and_a_row_for_each_level() {
    let broker = Broker::start(KEEPS);
    let client = &mut broker.client();
    send(
        client,
        "md.q.X",
        "INITIAL",
        1,
        json!({"wSymbol": "é\"", "wBidPrice": 5, "time": "own", "open": true}),
    );
    send(
        client,
        "md.q.X",
        "QUOTE",
        3,
        json!({"wBidSize": 10, "wSrcTime": "2026-03-02T10:31:05.25Z", "list": [1]}),
    );
    let levels = [1.5, 2.5].map(|price| json!({"wPlPrice": price, "wPlSize": 5, "wPlSide": "A"}));
    send(client, "md.q.B", "BOOK_INITIAL", 1, json!({"wPriceLevels": levels}));
    client.flush();
    let file = export(&broker, "all.PARQUET", &[]);
    let sql = "SELECT subject, suspect, MdSeqNum, wSymbol, wPlPrice, list FROM 'all.PARQUET'";
    let seen = read(&broker, &file, sql);
    for (column, duckdb, pandas) in [
        ("time", "TIMESTAMP WITH TIME ZONE", "datetime64[us, UTC]"),
        ("subject", "VARCHAR", "str"),
        ("MdSeqNum", "BIGINT", "int64"),
        ("wBidPrice", "DOUBLE", "float64"),
        ("wSrcTime", "TIMESTAMP WITH TIME ZONE", "datetime64[us, UTC]"),
        ("time_", "VARCHAR", "str"),
        ("open", "BOOLEAN", "object"),
    ] {
        assert_eq!(
            (&seen["duckdb"][column], &seen["pandas"][column]),
            (&json!(duckdb), &json!(pandas)),
            "{column}"
        );
    }
    let rows = json!([
        ["md.q.X", null, 1, "é\"", null, null],
        ["md.q.X", "sequence-gap", 3, null, null, "[1]"],
        ["md.q.B", null, 1, null, 1.5, null],
        ["md.q.B", null, 1, null, 2.5, null],
    ]);
    assert_eq!(seen["rows"], rows);

    let from = now(client);
    let count = "SELECT count(*) FROM 'later.parquet'";
    for (more, rows) in [(&["--from", &from][..], 0), (&["--from", &from, "--images"], 3)] {
        assert_eq!(
            read(&broker, &export(&broker, "later.parquet", more), count)["rows"],
            json!([[rows]])
        );
    }
    assert!(broker.run(&["export", "md.>", "all.csv"]).stderr.contains(".parquet or .jsonl"));
}

#[test]
fn the_manuals_query_makes_one_minute_bars() {
    let broker = Broker::start(KEEPS);
    let client = &mut broker.client();
    let mut random = fastrand::Rng::with_seed(18);
    for seq in 1..=500 {
        for subject in ["md.q.X", "md.q.Y"] {
            let kind =
                if seq == 1 { "INITIAL" } else { random.choice(["TRADE", "QUOTE"]).unwrap() };
            let trade = json!({"wTradePrice": f64::from(random.u8(..)) / 4.0, "wTradeVolume": random.u8(1..)});
            send(client, subject, kind, seq, trade);
        }
    }
    let mut bars = BTreeMap::new();
    for subject in ["md.q.X", "md.q.Y"] {
        for trade in history(client, subject, json!({"where": "MdMsgType = 'TRADE'"})) {
            let Some(time) = trade.header("Tickwell-Time") else { continue };
            let [price, volume] =
                ["wTradePrice", "wTradeVolume"].map(|name| trade.json()[name].as_f64().unwrap());
            let [_, high, low, close, sum] = bars
                .entry((subject, time[..16].to_owned()))
                .or_insert([price, price, price, price, 0.0]);
            (*high, *low, *close, *sum) = (price.max(*high), price.min(*low), price, *sum + volume);
        }
    }
    let manual = std::fs::read_to_string(repository("docs/history.md")).unwrap();
    let sql = manual.split_once("```sql\n").unwrap().1.split_once("```").unwrap().0;
    let rows = read(&broker, &export(&broker, "day.parquet", &[]), sql)["rows"].take();
    let rows = rows.as_array().unwrap().iter().map(|row| {
        let key = (row[0].as_str().unwrap(), row[1].as_str().unwrap()[..16].to_owned());
        (key, std::array::from_fn(|index| row[2 + index].as_f64().unwrap()))
    });
    assert!(!bars.is_empty());
    assert_eq!(BTreeMap::from_iter(rows), bars);
}

#[test]
fn lines_begin_with_the_images_and_give_another_broker_the_same_picture() {
    let broker = Broker::start(KEEPS);
    let client = &mut broker.client();
    send(client, "md.q.X", "INITIAL", 1, json!({"wAskPrice": 9}));
    let from = now(client);
    quote(client, "md.q.X", 2);
    let to = now(client);
    let then = client.request("$GET.md.q.X", "").json();
    quote(client, "md.q.X", 3);
    let file = export(&broker, "part.jsonl", &["--from", &from, "--to", &to]);
    let text = std::fs::read_to_string(&file).unwrap();
    assert_eq!(text.lines().count(), 2);
    assert_eq!(serde_json::from_str::<Value>(text.lines().next().unwrap()).unwrap()["time"], from);
    let other = Broker::start("");
    other.run(&["replay", "--speed", "1", &file]).success();
    assert_eq!(other.client().request("$GET.md.q.X", "").json(), then);
}

#[test]
fn replay_keeps_the_recorded_pace_and_names_a_line_without_a_time() {
    let broker = Broker::start("");
    let file = broker.dir().join("paced.jsonl");
    let line = |time: Value| format!("{}\n", json!({"subject": "a", "fields": {}, "time": time}));
    std::fs::write(&file, line(json!("1970-01-01T00:00:01Z")) + &line(json!(4000))).unwrap();
    let began = Instant::now();
    broker.run(&["replay", "--speed", "10", file.to_str().unwrap()]).success();
    assert!(began.elapsed().as_millis() >= 300);
    std::fs::write(&file, line(json!(1)) + &line(json!("soon"))).unwrap();
    assert!(
        broker
            .run(&["replay", "--speed", "1", file.to_str().unwrap()])
            .failure()
            .contains(r#"message 2 has no "time""#)
    );
    broker.run(&["replay", file.to_str().unwrap()]).success();
}
