//! The client's side of the NATS protocol, on blocking sockets.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

pub const HOST: Ipv4Addr = Ipv4Addr::LOCALHOST;
const READ_BYTES: usize = 256 << 10;
/// The longest that a read blocks, so that its thread can see that the run is over.
const READ_TIMEOUT: Duration = Duration::from_millis(50);

pub struct Delivery<'a> {
    pub subject: &'a [u8],
    pub sid: usize,
    pub headers: &'a [u8],
    pub payload: &'a [u8],
}

pub enum Frame<'a> {
    Delivery(Delivery<'a>),
    Ping,
    Pong,
    Info,
}

/// Connects, and sends CONNECT.
pub fn connect(port: u16, patience: Duration) -> Result<(TcpStream, Reader)> {
    let mut socket = TcpStream::connect((HOST, port)).context("cannot connect")?;
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(READ_TIMEOUT))?;
    socket.set_write_timeout(Some(patience))?;
    socket.write_all(b"CONNECT {\"verbose\":false,\"headers\":true,\"name\":\"loadgen\"}\r\n")?;
    let reader = Reader { socket: socket.try_clone()?, buffer: Vec::new(), start: 0, end: 0 };
    Ok((socket, reader))
}

pub fn put_number(out: &mut Vec<u8>, number: u64) {
    out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
}

pub fn put_publish(out: &mut Vec<u8>, subject: &str, payload: &[u8]) {
    out.extend_from_slice(b"PUB ");
    out.extend_from_slice(subject.as_bytes());
    out.push(b' ');
    put_number(out, payload.len() as u64);
    out.extend_from_slice(b"\r\n");
    out.extend_from_slice(payload);
    out.extend_from_slice(b"\r\n");
}

pub struct Reader {
    socket: TcpStream,
    buffer: Vec<u8>,
    /// The bytes from `start` to `end` have been read and not yet parsed.
    start: usize,
    end: usize,
}

impl Reader {
    /// Reads once. Returns false if nothing came for a moment.
    pub fn fill(&mut self) -> Result<bool> {
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            self.end -= self.start;
            self.start = 0;
        }
        if self.buffer.len() < self.end + READ_BYTES {
            self.buffer.resize(self.end + READ_BYTES, 0);
        }
        match self.socket.read(&mut self.buffer[self.end..]) {
            Ok(0) => bail!("the server hung up"),
            Ok(count) => self.end += count,
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                return Ok(false);
            }
            Err(error) => return Err(error.into()),
        }
        Ok(true)
    }

    /// The next whole frame of those read so far.
    pub fn frame(&mut self) -> Result<Option<Frame<'_>>> {
        let Some((frame, length)) = parse(&self.buffer[self.start..self.end])? else {
            return Ok(None);
        };
        self.start += length;
        Ok(Some(frame))
    }
}

/// The frame at the start of `bytes`, and its length.
fn parse(bytes: &[u8]) -> Result<Option<(Frame<'_>, usize)>> {
    let Some(newline) = memchr::memchr(b'\n', bytes) else { return Ok(None) };
    let line = &bytes[..newline.saturating_sub(1)];
    let body = newline + 1;
    let head = match line {
        b"PING" => return Ok(Some((Frame::Ping, body))),
        b"PONG" => return Ok(Some((Frame::Pong, body))),
        [b'I', b'N', b'F', b'O', ..] => return Ok(Some((Frame::Info, body))),
        _ => Head::parse(line),
    };
    let Some(head) = head else { bail!("the server said {}", line.escape_ascii()) };
    let Some(content) = bytes.get(body..body + head.total_bytes + 2) else { return Ok(None) };
    ensure!(content.ends_with(b"\r\n"), "a wrong length in {}", line.escape_ascii());
    let (headers, payload) = content[..head.total_bytes].split_at(head.header_bytes);
    let delivery = Delivery { subject: head.subject, sid: head.sid, headers, payload };
    Ok(Some((Frame::Delivery(delivery), body + content.len())))
}

/// The first line of a delivery. The feeds have no reply subjects.
struct Head<'a> {
    subject: &'a [u8],
    sid: usize,
    header_bytes: usize,
    total_bytes: usize,
}

impl<'a> Head<'a> {
    fn parse(line: &'a [u8]) -> Option<Self> {
        let (rest, total_bytes) = last_number(line)?;
        if let Some(rest) = rest.strip_prefix(b"MSG ") {
            let (subject, sid) = last_number(rest)?;
            return Some(Self { subject, sid, header_bytes: 0, total_bytes });
        }
        if let Some(rest) = rest.strip_prefix(b"HMSG ") {
            let (rest, header_bytes) = last_number(rest)?;
            let (subject, sid) = last_number(rest)?;
            let head = Self { subject, sid, header_bytes, total_bytes };
            return (header_bytes <= total_bytes).then_some(head);
        }
        // The relay passes on the publisher's own frames.
        let subject = rest.strip_prefix(b"PUB ")?;
        Some(Self { subject, sid: 0, header_bytes: 0, total_bytes })
    }
}

/// Splits `words 123` into `words` and 123.
fn last_number(line: &[u8]) -> Option<(&[u8], usize)> {
    let mut number = 0;
    let mut scale = 1;
    for (place, &byte) in line.iter().enumerate().rev().take(11) {
        match byte {
            b'0'..=b'9' => number += usize::from(byte - b'0') * scale,
            b' ' if scale > 1 => return Some((&line[..place], number)),
            _ => return None,
        }
        scale *= 10;
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_is_parsed_only_once_it_is_whole() {
        let bytes = b"HMSG md.A 12 12 14\r\nNATS/1.0\r\n\r\n{}\r\n";
        for cut in 0..bytes.len() {
            assert!(parse(&bytes[..cut]).unwrap().is_none());
        }
        let Some((Frame::Delivery(got), length)) = parse(bytes).unwrap() else { panic!() };
        assert_eq!((got.subject, got.sid, got.payload), (&b"md.A"[..], 12, &b"{}"[..]));
        assert_eq!(length, bytes.len());
    }

    #[test]
    fn errors_and_wrong_lengths_fail() {
        for bytes in ["-ERR 'Slow Consumer'\r\n", "MSG a 1 1\r\nab\r\n", "HMSG a 1 3 2\r\nab\r\n"] {
            assert!(parse(bytes.as_bytes()).is_err(), "{bytes}");
        }
    }
}
