//! The HTTP listener: its API, its door, the metrics and the console.

mod api;
mod console;
mod finding;
mod gate;
mod metrics;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::support::{Broker, PATIENCE};

#[derive(Debug)]
struct Reply {
    status: u16,
    head: String,
    body: String,
}

impl Reply {
    #[track_caller]
    fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }

    fn header(&self, name: &str) -> Option<&str> {
        self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    /// The status and the code of an error that has the API's one shape.
    #[track_caller]
    fn refusal(&self) -> (u16, String) {
        let error = &self.json()["error"];
        assert!(error["message"].as_str().is_some_and(|text| !text.is_empty()), "{self:?}");
        (self.status, error["code"].as_str().unwrap().to_owned())
    }
}

/// Sends `"METHOD /path"` as it stands, with a `Host` unless `headers` has one.
fn request(broker: &Broker, line: &str, headers: &[&str]) -> Reply {
    let host = format!("Host: {}", broker.http());
    let mut headers = headers.to_vec();
    if !headers.iter().any(|header| header.starts_with("Host:")) {
        headers.push(&host);
    }
    let mut stream = TcpStream::connect(broker.http()).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    let text = format!("{line} HTTP/1.1\r\n{}\r\n\r\n", headers.join("\r\n"));
    stream.write_all(text.as_bytes()).unwrap();
    let (mut stream, mut head) = (BufReader::new(stream), String::new());
    while stream.read_line(&mut head).unwrap() > 2 {}
    let mut reply = Reply { status: head[9..12].parse().unwrap(), head, body: String::new() };
    let len = reply.header("content-length").map_or(0, |len| len.parse().unwrap());
    stream.take(len).read_to_string(&mut reply.body).unwrap();
    reply
}

fn quote(kind: &str, seq: u64, bid: f64) -> String {
    json!({"MdMsgType": kind, "MdSeqNum": seq, "wBidPrice": bid}).to_string()
}

/// Each operation of the OpenAPI description, as `"METHOD /path"` with 1 for each parameter.
fn operations(description: &Value) -> Vec<String> {
    let paths = description["paths"].as_object().unwrap();
    let of_path = |(path, item): (&String, &Value)| {
        let parts = path.split('/').map(|part| if part.starts_with('{') { "1" } else { part });
        let path = parts.collect::<Vec<_>>().join("/");
        let methods = item.as_object().unwrap().keys();
        methods.map(|method| format!("{} {path}", method.to_uppercase())).collect::<Vec<_>>()
    };
    paths.iter().flat_map(of_path).collect()
}
