//! `$GET` with `at`, and `$HISTORY`, also over HTTP and as commands.

use super::*;

#[test]
fn an_image_is_as_it_was_with_the_mark_that_it_had() {
    let mut broker = Broker::start(KEEPS);
    let client = &mut broker.client();
    let mut times = vec![now(client)];
    for seq in [1, 2, 4] {
        quote(client, "md.X", seq);
        times.push(now(client));
    }
    send(client, "md.X", "RECAP", 5, json!({"wAskPrice": 9}));
    times.push(now(client));
    send(client, "md.X", "DELETE", 6, json!({}));
    times.push(now(client));
    for _ in 0..2 {
        let client = &mut broker.client();
        let images = times.iter().map(|time| at(client, "md.X", time));
        let seen = images.map(|image| {
            let mark = image.header("Tickwell-Reason").or(image.header("Tickwell-Cache")).unwrap();
            format!("{mark} {}", image.json()["wBidPrice"])
        });
        let expected =
            ["no-data null", "ok 1", "ok 2", "sequence-gap 4", "ok null", "no-data null"];
        assert_eq!(Vec::from_iter(seen), expected);
        broker.restart();
    }
    let printed = broker.run(&["get", "--at", &times[2], "md.X"]).success();
    assert_eq!(serde_json::from_str::<Value>(&printed).unwrap()["wBidPrice"], 2);
    assert!(broker.run(&["get", "--at", &times[2], "md.*"]).success().contains(r#""wBidPrice":2"#));
    assert_eq!(broker.http_json(&format!("/api/v1/images/md.X?at={}", times[1]))["wBidPrice"], 1);
}

#[test]
fn a_past_image_takes_a_view_and_a_format() {
    let broker = Broker::start(KEEPS);
    let client = &mut broker.client();
    let levels = [1, 2, 3].map(|price| json!({"wPlPrice": price, "wPlSize": 5, "wPlSide": "B"}));
    send(client, "md.B", "BOOK_INITIAL", 1, json!({"wPriceLevels": levels}));
    let then = now(client);
    let views = [json!({"depth": 1}), json!({"format": "omnm"}), json!({"fields": ["wSymbol"]})];
    let live = views.clone().map(|view| client.request("$GET.md.B", view.to_string()).payload);
    send(client, "md.B", "BOOK_CLEAR", 2, json!({}));
    let past = views.map(|mut view| {
        view["at"] = then.as_str().into();
        client.request("$GET.md.B", view.to_string()).payload
    });
    assert_eq!(past, live);
}

#[test]
fn a_time_or_a_subject_that_is_not_kept_is_refused() {
    let broker = Broker::start(&format!("{KEEPS}[cache.plain]\nsubjects = ['plain.>']"));
    let client = &mut broker.client();
    for (subject, time, code) in [
        ("md.X", json!("-10m"), "no-history"),
        ("md.X", json!(1_000), "no-history"),
        ("md.X", json!("2200-01-01T00:00:00Z"), "no-history"),
        ("plain.X", json!("-0s"), "no-history"),
        ("uncached", json!("-0s"), "no-history"),
        ("md.X", json!("noon"), "bad-request"),
        ("md.X", json!(1.5), "bad-request"),
    ] {
        let image = client.request(&format!("$GET.{subject}"), json!({"at": time}).to_string());
        assert_eq!(outline(&[image]), code, "{subject} at {time}");
        assert_eq!(outline(&history(client, subject, json!({"from": time}))), code);
        let subscription =
            format!("image,from={}.{subject}", option(time.to_string().trim_matches('"')));
        assert_eq!(outline(&replay(&broker, &subscription, "live").1), "refused", "{subscription}");
    }
    for subscription in
        ["image,from=-0s.>", "live,from=-0s.md.X", "image,to=-0s.md.X", "durable=d,from=-0s.md.X"]
    {
        assert_eq!(outline(&replay(&broker, subscription, "live").1), "refused", "{subscription}");
    }
    assert_eq!(outline(&history(client, "md.X", json!({"depth": 1}))), "bad-request");
    assert!(broker.run(&["history", "plain.X"]).failure().contains("cache.plain.history is off"));
}

#[test]
fn past_messages_come_oldest_first_with_their_times_and_the_events_among_them() {
    let broker = Broker::start(KEEPS);
    let client = &mut broker.client();
    let start = now(client);
    quote(client, "md.X", 1);
    send(client, "md.X", "TRADE", 2, json!({"wTradePrice": 1.50}));
    quote(client, "md.Y", 1);
    let middle = now(client);
    send(client, "md.X", "TRADE", 4, json!({}));
    quote(client, "md.X", 5);
    client.publish("md.X", "unreadable");
    send(client, "md.X", "RECAP", 6, json!({}));
    let mut ask = |question| outline(&history(client, "md.X", question));
    assert_eq!(ask(json!({"last": 100})), "1 2 suspect 4 5 6 ok end-of-history");
    assert_eq!(ask(json!({"last": 2})), "suspect 5 6 ok end-of-history");
    assert_eq!(ask(json!({"from": start, "to": middle})), "1 2 end-of-history");
    assert_eq!(ask(json!({"from": middle})), "suspect 4 5 6 ok end-of-history");
    assert_eq!(
        ask(json!({"last": 2, "where": "MdMsgType = 'TRADE'"})),
        "2 suspect 4 ok end-of-history"
    );
    assert_eq!(ask(json!({"last": 1, "to": middle})), "2 end-of-history");

    let all = history(client, "md.X", json!({}));
    assert_eq!(all.last().unwrap().json(), json!({"event": "end-of-history", "messages": 5}));
    let times = Vec::from_iter(all.iter().filter_map(|message| message.header("Tickwell-Time")));
    assert!(times.is_sorted() && *start < *times[0] && times[1] <= &*middle && *middle < *times[2]);
    assert!(times.iter().all(|time| time.len() == "2026-03-02T10:31:05.000250Z".len()));
    let converted = history(client, "md.X", json!({"last": 1, "to": middle, "format": "omnm"}));
    assert_eq!(converted[0].payload[0], b'O');

    let items = broker.http_json("/api/v1/history/md.X?last=3")["items"].take();
    assert_eq!(
        (&items[0]["reason"], &items[1]["time"]),
        (&json!("sequence-gap"), &json!(times[2]))
    );
    let printed = broker.run(&["history", "md.X", "-n", "1", "--to", &middle]).success();
    let line: Value = serde_json::from_str(&printed).unwrap();
    assert_eq!((&line["time"], &line["fields"]["MdSeqNum"]), (&json!(times[1]), &json!(2)));
}

#[test]
fn an_answer_has_at_most_32768_messages() {
    let broker = Broker::start(KEEPS);
    let client = &mut broker.client();
    (1..=32_769).for_each(|seq| quote(client, "md.X", seq));
    assert_eq!(outline(&history(client, "md.X", json!({}))), "too-many-messages");
    let most = history(client, "md.X", json!({"last": 32_768}));
    let numbers = most.iter().filter_map(|message| message.json()["MdSeqNum"].as_u64());
    assert!(numbers.eq(2..=32_769));
    assert_eq!(
        broker.metric(r#"tickwell_limit_refusals_total{limit="history_request_messages"}"#),
        1.0
    );
}

#[test]
fn an_answer_that_does_not_fit_the_memory_is_refused() {
    let broker = Broker::start(&format!("limits.max_buffer_memory = '16MiB'\n{KEEPS}"));
    let client = &mut broker.client();
    for seq in 1..=100 {
        send(client, "md.X", "RECAP", seq, json!({"text": "x".repeat(60_000)}));
        history(client, "md.X", json!({"last": 1}));
    }
    assert_eq!(outline(&history(client, "md.X", json!({"last": 100}))), "limit");
    assert_eq!(outline(&history(client, "md.X", json!({"last": 2}))), "99 100 end-of-history");
}

#[test]
fn a_raw_cache_keeps_any_bytes_and_their_headers() {
    let broker = Broker::start(&format!("{KEEPS}plugin = 'raw'"));
    let client = &mut broker.client();
    client.publish_with("md.X", None, &[("Desk", "rates")], [0, 255]);
    let then = now(client);
    client.publish("md.X", "later");
    assert_eq!(at(client, "md.X", &then).payload, [0, 255]);
    let first = history(client, "md.X", json!({})).remove(0);
    assert_eq!((first.header("Desk"), &first.payload[..]), (Some("rates"), &[0, 255][..]));
    assert_eq!(broker.http_json("/api/v1/history/md.X")["items"][0]["base64"], "AP8=");
}
