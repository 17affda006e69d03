//! A blocking NATS client that reads only when the test tells it to, so a test can also stall it.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};

use serde_json::{Value, json};

use super::PATIENCE;

#[derive(Clone, PartialEq)]
pub struct Message {
    pub subject: String,
    pub sid: String,
    pub reply: Option<String>,
    /// The code after `NATS/1.0`, such as 503 for no responders.
    pub status: Option<u16>,
    pub headers: Vec<(String, String)>,
    pub payload: Vec<u8>,
}

impl Message {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    #[track_caller]
    pub fn text(&self) -> &str {
        std::str::from_utf8(&self.payload).unwrap()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.payload).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }

    /// The kind of a `$SUB.event`, or `None` for any other message.
    pub fn event(&self) -> Option<String> {
        (self.subject == "$SUB.event").then(|| self.json()["event"].as_str().unwrap().to_owned())
    }
}

impl std::fmt::Debug for Message {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { subject, sid, reply, status, headers, payload } = self;
        write!(f, "{subject} {sid} {reply:?} {status:?} {headers:?} {}", payload.escape_ascii())
    }
}

/// One thing that a server sent.
#[derive(Clone, Debug, PartialEq)]
pub enum Frame {
    Message(Message),
    Info(Value),
    Ping,
    Pong,
    Ok,
    /// The text of an `-ERR`, without its quotes.
    Error(String),
    Closed,
}

pub struct Client {
    /// The server's greeting.
    pub info: Value,
    stream: BufReader<TcpStream>,
    /// Messages that arrived while the client waited for something else.
    early: VecDeque<Message>,
    last_sid: u64,
}

impl Client {
    /// Reads the greeting and sends nothing.
    #[track_caller]
    pub fn open(address: SocketAddr) -> Self {
        Self::try_open(address).expect("the server greets")
    }

    /// As [`Self::open`], for a server that may be down.
    #[track_caller]
    pub fn try_open(address: SocketAddr) -> Option<Self> {
        let stream = TcpStream::connect(address).ok()?;
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        let stream = BufReader::new(stream);
        let mut client = Self { info: Value::Null, stream, early: VecDeque::new(), last_sid: 0 };
        match client.frame() {
            Frame::Info(info) => client.info = info,
            Frame::Closed => return None,
            other => panic!("expected INFO, got {other:?}"),
        }
        Some(client)
    }

    #[track_caller]
    pub fn connect(address: SocketAddr) -> Self {
        Self::connect_with(address, json!({}))
    }

    #[track_caller]
    pub fn login(address: SocketAddr, user: &str, password: &str) -> Self {
        Self::connect_with(address, json!({"user": user, "pass": password}))
    }

    /// Connects with headers and no-responders on, and these `CONNECT` options on top.
    #[track_caller]
    pub fn connect_with(address: SocketAddr, options: Value) -> Self {
        let mut all = json!({"verbose": false, "headers": true, "no_responders": true});
        all.as_object_mut().unwrap().extend(options.as_object().unwrap().clone());
        let mut client = Self::open(address);
        client.send(format!("CONNECT {all}\r\n"));
        client.flush();
        client
    }

    /// The socket, to shut down or to clone for a writing thread.
    pub fn socket(&self) -> &TcpStream {
        self.stream.get_ref()
    }

    /// Writes these bytes as they are.
    #[track_caller]
    pub fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.stream.get_mut().write_all(bytes.as_ref()).unwrap();
    }

    #[track_caller]
    pub fn publish(&mut self, subject: &str, payload: impl AsRef<[u8]>) {
        self.publish_with(subject, None, &[], payload);
    }

    /// `PUB`, or `HPUB` when there are headers.
    #[track_caller]
    pub fn publish_with(
        &mut self,
        subject: &str,
        reply: Option<&str>,
        headers: &[(&str, &str)],
        payload: impl AsRef<[u8]>,
    ) {
        let payload = payload.as_ref();
        let to = reply.map_or(subject.to_owned(), |reply| format!("{subject} {reply}"));
        let head = if headers.is_empty() {
            format!("PUB {to} {}\r\n", payload.len())
        } else {
            let lines: Vec<_> =
                headers.iter().map(|(key, text)| format!("{key}: {text}")).collect();
            let block = format!("NATS/1.0\r\n{}\r\n\r\n", lines.join("\r\n"));
            format!("HPUB {to} {} {}\r\n{block}", block.len(), block.len() + payload.len())
        };
        self.send([head.as_bytes(), payload, b"\r\n"].concat());
    }

    /// Subscribes to `pattern` or `"pattern queue"`, and returns the sid once the server has it.
    #[track_caller]
    pub fn subscribe(&mut self, pattern: &str) -> String {
        self.last_sid += 1;
        self.send(format!("SUB {pattern} {}\r\n", self.last_sid));
        self.flush();
        self.last_sid.to_string()
    }

    #[track_caller]
    pub fn unsubscribe(&mut self, sid: &str) {
        self.send(format!("UNSUB {sid}\r\n"));
    }

    /// Waits until the server has acted on all that was sent. Messages meanwhile are kept.
    #[track_caller]
    pub fn flush(&mut self) {
        self.send("PING\r\n");
        assert_eq!(self.control_frame(), Frame::Pong);
    }

    /// The next message. An `-ERR` or a closed connection fails the test.
    #[track_caller]
    pub fn message(&mut self) -> Message {
        self.early.pop_front().unwrap_or_else(|| self.read_message())
    }

    /// The messages before the next `$SUB.event` of this kind, which is taken too.
    #[track_caller]
    pub fn messages_until_event(&mut self, kind: &str) -> Vec<Message> {
        let messages = std::iter::repeat_with(|| self.message());
        messages.take_while(|message| message.event().as_deref() != Some(kind)).collect()
    }

    /// The messages that the server sends before it answers a PING.
    #[track_caller]
    pub fn drain(&mut self) -> Vec<Message> {
        self.flush();
        self.early.drain(..).collect()
    }

    /// The text of the next `-ERR`. Messages before it are kept.
    #[track_caller]
    pub fn error(&mut self) -> String {
        match self.control_frame() {
            Frame::Error(text) => text,
            other => panic!("expected -ERR, got {other:?}"),
        }
    }

    /// Reads and discards until the server closes the connection.
    #[track_caller]
    pub fn wait_until_closed(&mut self) {
        while self.frame() != Frame::Closed {}
    }

    #[track_caller]
    pub fn request(&mut self, subject: &str, payload: impl AsRef<[u8]>) -> Message {
        self.request_with(subject, &[], payload)
    }

    /// The first reply. Other messages meanwhile are kept.
    #[track_caller]
    pub fn request_with(
        &mut self,
        subject: &str,
        headers: &[(&str, &str)],
        payload: impl AsRef<[u8]>,
    ) -> Message {
        self.last_sid += 1;
        let sid = self.last_sid.to_string();
        let inbox = format!("_INBOX.{:x}", fastrand::u64(..));
        self.send(format!("SUB {inbox} {sid}\r\nUNSUB {sid} 1\r\n"));
        self.publish_with(subject, Some(&inbox), headers, payload);
        loop {
            match self.read_message() {
                reply if reply.sid == sid => return reply,
                other => self.early.push_back(other),
            }
        }
    }

    /// The next frame on the wire, whatever it is. It passes over messages that were kept.
    #[track_caller]
    pub fn frame(&mut self) -> Frame {
        let mut line = String::new();
        match self.stream.read_line(&mut line) {
            Err(error) if error.kind() == std::io::ErrorKind::ConnectionReset => line.clear(),
            Err(error) => panic!("nothing came from the server: {error}"),
            Ok(_) => {}
        }
        let Some(line) = line.strip_suffix("\r\n") else { return Frame::Closed };
        match line.split_once(' ').unwrap_or((line, "")) {
            ("MSG", rest) => self.message_frame(rest, false),
            ("HMSG", rest) => self.message_frame(rest, true),
            ("INFO", rest) => Frame::Info(serde_json::from_str(rest).unwrap()),
            ("-ERR", rest) => Frame::Error(rest.trim_matches('\'').to_owned()),
            ("PING", _) => Frame::Ping,
            ("PONG", _) => Frame::Pong,
            ("+OK", _) => Frame::Ok,
            _ => panic!("not the NATS protocol: {line:?}"),
        }
    }

    fn message_frame(&mut self, line: &str, has_headers: bool) -> Frame {
        let mut words: Vec<_> = line.split_whitespace().collect();
        let total: usize = words.pop().unwrap().parse().unwrap();
        let header_len = if has_headers { words.pop().unwrap().parse().unwrap() } else { 0 };
        let mut body = vec![0; total + 2];
        if self.stream.read_exact(&mut body).is_err() {
            return Frame::Closed;
        }
        assert!(body.ends_with(b"\r\n"), "a wrong length in {line:?}");
        let mut lines = std::str::from_utf8(&body[..header_len]).unwrap().lines();
        let status = lines.next().and_then(|first| first.split(' ').nth(1)?.parse().ok());
        let headers = lines.filter_map(|line| line.split_once(':'));
        Frame::Message(Message {
            subject: words[0].to_owned(),
            sid: words[1].to_owned(),
            reply: words.get(2).map(|reply| (*reply).to_owned()),
            status,
            headers: headers.map(|(key, text)| (key.to_owned(), text.trim().to_owned())).collect(),
            payload: body[header_len..total].to_vec(),
        })
    }

    /// The next frame that a test may care about. PINGs are answered on the way.
    #[track_caller]
    fn notable_frame(&mut self) -> Frame {
        loop {
            match self.frame() {
                Frame::Ping => self.send("PONG\r\n"),
                Frame::Ok | Frame::Info(_) => {}
                other => return other,
            }
        }
    }

    #[track_caller]
    fn read_message(&mut self) -> Message {
        match self.notable_frame() {
            Frame::Message(message) => message,
            other => panic!("expected a message, got {other:?}"),
        }
    }

    #[track_caller]
    fn control_frame(&mut self) -> Frame {
        loop {
            match self.notable_frame() {
                Frame::Message(message) => self.early.push_back(message),
                other => return other,
            }
        }
    }
}
