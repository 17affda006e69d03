//! A nats-server, and the wires to it, which are slow, lose things and get cut.

use std::collections::VecDeque;
use std::io::Write;

use fastrand::Rng;

use crate::broker::Message;
use crate::clock::Nanos;
use crate::subject;

pub const MAX_PAYLOAD: usize = 4096;

/// Bytes in order, each piece with the time at which it arrives.
#[derive(Default)]
struct Wire(VecDeque<(Nanos, Vec<u8>)>);

impl Wire {
    fn send(&mut self, bytes: Vec<u8>, arrival: Nanos) {
        let behind = self.0.back().map_or(0, |&(arrival, _)| arrival);
        self.0.push_back((arrival.max(behind), bytes));
    }

    fn receive(&mut self, now: Nanos) -> Option<Vec<u8>> {
        self.0.pop_front_if(|(arrival, _)| *arrival <= now).map(|(_, bytes)| bytes)
    }
}

#[derive(Default)]
struct Socket {
    up: Wire,
    down: Wire,
    /// Patterns and sids.
    subscriptions: Vec<(String, String)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Fault {
    #[default]
    None,
    /// Connections are closed and refused.
    Cut,
    /// Bytes vanish, and neither end is told.
    Dead,
    /// Other nodes' messages vanish, as between two servers.
    Deaf,
}

#[derive(Default)]
struct Port {
    socket: Option<Socket>,
    fault: Fault,
}

pub struct Server {
    ports: Vec<Port>,
    random: Rng,
    longest_delay: Nanos,
    /// The subjects of the recap requests that have crossed it.
    pub recap_requests: Vec<String>,
}

impl Server {
    pub fn new(nodes: usize, mut random: Rng) -> Self {
        Self {
            ports: (0..nodes).map(|_| Port::default()).collect(),
            longest_delay: [100_000, 1_000_000, 15_000_000][random.usize(..3)],
            random,
            recap_requests: Vec::new(),
        }
    }

    pub fn set_fault(&mut self, node: usize, fault: Fault) {
        let port = &mut self.ports[node];
        // TCP loses nothing from the middle of a stream, so a dead connection never recovers.
        if fault == Fault::Cut || port.fault == Fault::Dead {
            port.socket = None;
        }
        port.fault = fault;
    }

    pub fn accept(&mut self, node: usize) -> bool {
        let port = &mut self.ports[node];
        port.socket = matches!(port.fault, Fault::None | Fault::Deaf).then(Socket::default);
        port.socket.is_some()
    }

    pub fn is_open(&self, node: usize) -> bool {
        self.ports[node].socket.is_some()
    }

    pub fn close(&mut self, node: usize) {
        self.ports[node].socket = None;
    }

    /// Takes at once all that a node has written, as its last act is to wait for that.
    pub fn drain(&mut self, node: usize, now: Nanos) {
        self.read_from(node, Nanos::MAX, now);
    }

    /// `commands` must be whole ones.
    pub fn write(&mut self, node: usize, commands: Vec<u8>, now: Nanos) {
        let arrival = now + self.random.u64(1..self.longest_delay);
        if let Port { socket: Some(socket), fault: Fault::None | Fault::Deaf } =
            &mut self.ports[node]
        {
            socket.up.send(commands, arrival);
        }
    }

    pub fn read(&mut self, node: usize, now: Nanos) -> Option<Vec<u8>> {
        let port = &mut self.ports[node];
        port.socket.as_mut()?.down.receive(now).filter(|_| port.fault != Fault::Dead)
    }

    /// When the next bytes arrive anywhere, after `now`.
    pub fn next_arrival(&self, now: Nanos) -> Option<Nanos> {
        let sockets = self.ports.iter().flat_map(|port| &port.socket);
        let firsts = sockets.flat_map(|socket| [socket.up.0.front(), socket.down.0.front()]);
        firsts.flatten().map(|&(arrival, _)| arrival).filter(|&arrival| arrival > now).min()
    }

    pub fn run(&mut self, now: Nanos) {
        (0..self.ports.len()).for_each(|node| self.read_from(node, now, now));
    }

    fn read_from(&mut self, node: usize, until: Nanos, now: Nanos) {
        while let Some(bytes) = self.ports[node].socket.as_mut().and_then(|s| s.up.receive(until)) {
            let mut rest = &bytes[..];
            while !rest.is_empty() {
                self.obey(node, &mut rest, now);
            }
        }
    }

    fn obey(&mut self, node: usize, input: &mut &[u8], now: Nanos) {
        let line = input.split_off(..=memchr::memchr(b'\n', input).unwrap()).unwrap();
        let words: Vec<_> = str::from_utf8(line).unwrap().split_ascii_whitespace().collect();
        let socket = self.ports[node].socket.as_mut().unwrap();
        let (subject, headers_len, len) = match words[..] {
            ["PING"] => {
                return socket
                    .down
                    .send(b"PONG\r\n".into(), now + self.random.u64(1..self.longest_delay));
            }
            ["SUB", pattern, .., sid] => {
                return socket.subscriptions.push((pattern.into(), sid.into()));
            }
            ["UNSUB", sid] => return socket.subscriptions.retain(|(_, other)| other != sid),
            ["PUB", subject, len] => (subject, "0", len),
            ["HPUB", subject, headers_len, len] => (subject, headers_len, len),
            _ => panic!("the server cannot read {words:?}"),
        };
        let len: usize = len.parse().unwrap();
        assert!(len <= MAX_PAYLOAD, "Maximum Payload Violation on {subject}");
        let body = &input.split_off(..len + 2).unwrap()[..len];
        let (headers, payload) = body.split_at(headers_len.parse().unwrap());
        self.recap_requests.extend(subject.strip_prefix("$RECAP.").map(str::to_owned));
        self.publish(
            Some(node),
            Message { headers, ..Message::new(subject.as_bytes(), payload) },
            now,
        );
    }

    /// `from` is `None` for a publisher that is attached to the server itself.
    pub fn publish(&mut self, from: Option<usize>, message: Message<'_>, now: Nanos) {
        let Message { subject, headers, payload, .. } = message;
        for (node, Port { socket, fault }) in self.ports.iter_mut().enumerate() {
            let is_passed_over = from == Some(node) || (*fault == Fault::Deaf && from.is_some());
            let Some(socket) = socket.as_mut().filter(|_| !is_passed_over) else { continue };
            for (pattern, sid) in &socket.subscriptions {
                if subject::covers(pattern.as_bytes(), subject) {
                    let mut bytes = [b"HMSG ", subject].concat();
                    write!(bytes, " {sid} {} {}\r\n", headers.len(), headers.len() + payload.len())
                        .unwrap();
                    bytes.extend([headers, payload, b"\r\n"].concat());
                    socket.down.send(bytes, now + self.random.u64(1..self.longest_delay));
                }
            }
        }
    }
}
