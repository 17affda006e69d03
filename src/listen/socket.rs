//! Accepting connections, the same for every listener.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rustix::net::sockopt;
use serde_json::json;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::tls::Tls;
use crate::broker::{Broker, Seat};

/// A vanished peer is noticed by TCP keep-alive within about a minute. A slow one answers those
/// probes from its kernel, and so stays.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(30);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);
const KEEPALIVE_PROBES: u32 = 3;
/// Room for everyone connecting at once, as at the open.
const BACKLOG: u32 = 4096;
/// When everyone subscribes at once, a publisher waits behind no more connections than this.
const JOINING_AT_ONCE: usize = 4;

/// What a listener is given.
#[derive(Clone)]
pub struct Context {
    pub broker: Arc<Broker>,
    pub tls: Arc<Tls>,
    /// Cancelled at shutdown, which ends every task from [`Self::spawn`].
    pub stop: CancellationToken,
    pub tasks: TaskTracker,
    /// Turns at subscribing.
    pub joining: Arc<Semaphore>,
}

pub struct Accepted {
    pub stream: TcpStream,
    pub address: SocketAddr,
    /// To be held while the connection lives. `None` past `max_connections`: refuse and close.
    pub seat: Option<Seat>,
}

pub async fn bind(address: &str) -> std::io::Result<TcpListener> {
    let address = tokio::net::lookup_host(address).await?.next();
    let address = address.ok_or(std::io::ErrorKind::AddrNotAvailable)?;
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

impl Context {
    pub fn new(broker: Arc<Broker>, tls: Arc<Tls>) -> Self {
        let joining = Arc::new(Semaphore::new(JOINING_AT_ONCE));
        Self { broker, tls, stop: Default::default(), tasks: Default::default(), joining }
    }

    /// Runs `task` until it ends or the broker stops.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(self.stop.clone().run_until_cancelled_owned(task));
    }

    /// The next connection, counted against `max_connections`.
    pub async fn accept(&self, listener: &TcpListener) -> Accepted {
        let (stream, address) = self.accept_socket(listener).await;
        Accepted { stream, address, seat: self.broker.take_seat() }
    }

    /// The next socket. Errors are waited out, as descriptors come back when others close.
    pub async fn accept_socket(&self, listener: &TcpListener) -> (TcpStream, SocketAddr) {
        loop {
            match listener.accept().await {
                Ok((stream, address)) => {
                    // A socket that refuses these has closed already, which its first read finds.
                    _ = tune(&stream);
                    return (stream, address);
                }
                Err(error) if error.kind() == std::io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    self.broker
                        .monitor()
                        .limit("open_files", || json!({"error": error.to_string()}));
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }

    /// Gives `login` the time that a connection has to log in.
    pub async fn within_login_time<T>(&self, login: impl Future<Output = T>) -> Option<T> {
        let done = tokio::time::timeout(self.broker.limits().login_timeout, login).await;
        done.inspect_err(|_| self.broker.monitor().limit("login_timeout", || json!({}))).ok()
    }
}

fn tune(stream: &TcpStream) -> std::io::Result<()> {
    stream.set_nodelay(true)?;
    sockopt::set_socket_keepalive(stream, true)?;
    sockopt::set_tcp_keepidle(stream, KEEPALIVE_IDLE)?;
    sockopt::set_tcp_keepintvl(stream, KEEPALIVE_INTERVAL)?;
    Ok(sockopt::set_tcp_keepcnt(stream, KEEPALIVE_PROBES)?)
}
