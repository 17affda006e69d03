//! A WebSocket that looks like a TCP port, so that [`super::Client`] can use it.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};

/// Upgrades `path` with these header lines, and gives the address at which one client can use it.
#[track_caller]
pub fn through_websocket(http: SocketAddr, path: &str, headers: &[&str]) -> SocketAddr {
    let mut far = TcpStream::connect(http).unwrap();
    far.set_nodelay(true).unwrap();
    let headers: String = headers.iter().map(|line| format!("{line}\r\n")).collect();
    let request = format!(
        "GET {path} HTTP/1.1\r\nHost: {http}\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\
         Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n{headers}\r\n"
    );
    far.write_all(request.as_bytes()).unwrap();
    let mut frames = BufReader::new(far.try_clone().unwrap());
    let mut head = String::new();
    while frames.read_line(&mut head).unwrap() > 2 {}
    assert!(head.starts_with("HTTP/1.1 101"), "{head}");
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        let (near, _) = listener.accept().unwrap();
        near.set_nodelay(true).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| (unwrap_frames(frames, &near), near.shutdown(Shutdown::Both)));
            _ = wrap_in_frames(&near, &far);
            _ = far.shutdown(Shutdown::Both);
        });
    });
    address
}

/// Short binary frames, with a mask that changes nothing.
fn wrap_in_frames(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut bytes = [0; 125];
    while let len @ 1.. = from.read(&mut bytes)? {
        to.write_all(&[&[0x82, 0x80 | len as u8, 0, 0, 0, 0], &bytes[..len]].concat())?;
    }
    Ok(())
}

fn unwrap_frames(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    const BINARY: u8 = 0x82;
    let mut head = [0; 2];
    while from.read_exact(&mut head).is_ok() && head[0] == BINARY {
        let mut len = [0; 8];
        match head[1] {
            126 => from.read_exact(&mut len[6..])?,
            127 => from.read_exact(&mut len)?,
            short => len[7] = short,
        }
        io::copy(&mut from.by_ref().take(u64::from_be_bytes(len)), &mut to)?;
    }
    Ok(())
}
