//! A TCP relay on loopback that can lose what it is given, or cut its connections.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

#[derive(Default)]
struct State {
    swallowing: bool,
    refusing: bool,
    closed: bool,
    swallowed: Vec<u8>,
    streams: Vec<TcpStream>,
}

pub struct Proxy {
    pub address: SocketAddr,
    state: Arc<Mutex<State>>,
}

impl Proxy {
    pub fn to(target: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self { address: listener.local_addr().unwrap(), state: Arc::default() };
        let shared = proxy.state.clone();
        std::thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let mut state = shared.lock().unwrap();
                if state.closed {
                    return;
                }
                let far = (!state.refusing).then(|| TcpStream::connect(target).ok());
                let Some(far) = far.flatten() else { continue };
                for (from, to) in [(&near, &far), (&far, &near)] {
                    let (from, to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                    let shared = shared.clone();
                    std::thread::spawn(move || relay(from, to, &shared));
                }
                state.streams.extend([near, far]);
            }
        });
        proxy
    }

    pub fn url(&self) -> String {
        format!("nats://{}", self.address)
    }

    /// Loses all that either side sends, and tells neither.
    pub fn swallow(&self) {
        self.state.lock().unwrap().swallowing = true;
    }

    pub fn has_swallowed(&self, text: &str) -> bool {
        String::from_utf8_lossy(&self.state.lock().unwrap().swallowed).contains(text)
    }

    /// Closes every connection, and each new one.
    pub fn cut(&self) {
        self.reset(true);
    }

    /// Closes every connection, and relays new ones faithfully.
    pub fn mend(&self) {
        self.reset(false);
    }

    fn reset(&self, refusing: bool) {
        let mut state = self.state.lock().unwrap();
        state.streams.drain(..).for_each(|stream| _ = stream.shutdown(Shutdown::Both));
        (state.refusing, state.swallowing) = (refusing, false);
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.cut();
        self.state.lock().unwrap().closed = true;
        _ = TcpStream::connect(self.address);
    }
}

fn relay(mut from: TcpStream, mut to: TcpStream, state: &Mutex<State>) {
    let mut buffer = vec![0; 64 << 10];
    _ = to.set_nodelay(true);
    while let Ok(len @ 1..) = from.read(&mut buffer) {
        let mut state = state.lock().unwrap();
        if state.swallowing {
            state.swallowed.extend(&buffer[..len]);
            continue;
        }
        drop(state);
        if to.write_all(&buffer[..len]).is_err() {
            break;
        }
    }
    _ = to.shutdown(Shutdown::Both);
}
