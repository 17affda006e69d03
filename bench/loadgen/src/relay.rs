//! The floor under any server's cost: the same bytes through the same sockets, never parsed.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;

use anyhow::{Result, ensure};

/// Takes subscribers until a connection comes that subscribes to nothing. That is the publisher,
/// and the relay ends when it does.
pub fn serve(listener: &TcpListener) -> Result<()> {
    let mut subscribers = Vec::new();
    let mut publisher = loop {
        let (mut socket, _) = listener.accept()?;
        socket.set_nodelay(true)?;
        let mut greeting = String::new();
        let mut lines = BufReader::new(&socket);
        while !greeting.ends_with("PING\r\n") {
            ensure!(lines.read_line(&mut greeting)? > 0, "a client hung up");
        }
        socket.write_all(b"PONG\r\n")?;
        if !greeting.contains("\nSUB ") {
            break socket;
        }
        subscribers.push(socket);
    };
    let mut buffer = vec![0; 256 << 10];
    while let count @ 1.. = publisher.read(&mut buffer)? {
        for subscriber in &mut subscribers {
            subscriber.write_all(&buffer[..count])?;
        }
    }
    Ok(())
}
