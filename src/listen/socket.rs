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

use super::descriptors::{self, Room};
use super::mama::Exchanges;
use super::tls::Tls;
use crate::broker::{Broker, Seat};
use crate::vitals::Vitals;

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
    pub vitals: Vitals,
    /// Turns at subscribing.
    pub joining: Arc<Semaphore>,
    /// What each VPN knows of its OpenMAMA programs.
    pub exchanges: Arc<Exchanges>,
}

pub struct Accepted {
    pub stream: TcpStream,
    pub address: SocketAddr,
    /// To be held while the connection lives. `None` if there is no room: refuse and close.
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
    pub fn new(broker: Arc<Broker>, tls: Arc<Tls>, vitals: Vitals) -> Self {
        let joining = Arc::new(Semaphore::new(JOINING_AT_ONCE));
        let exchanges = Arc::new(Exchanges::new(&broker));
        Self {
            broker,
            tls,
            exchanges,
            stop: Default::default(),
            tasks: Default::default(),
            vitals,
            joining,
        }
    }

    /// Runs `task` until it ends or the broker stops.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(self.stop.clone().run_until_cancelled_owned(task));
    }

    /// As [`Self::spawn`], for a task whose death stops the node. `part` is such as "the tick".
    pub fn spawn_vital(&self, part: &'static str, task: impl Future<Output = ()> + Send + 'static) {
        self.spawn(self.vitals.clone().watch(part, task));
    }

    /// Closes the listeners and the connections, and ends the tasks.
    pub fn stop_tasks(&self) {
        self.broker.close_connections();
        self.stop.cancel();
        self.tasks.close();
    }

    /// The next connection, counted against `max_connections`.
    pub async fn accept(&self, listener: &TcpListener) -> Accepted {
        let (stream, address, room) = self.accept_with_room(listener, Room::Refusal).await;
        if room == Room::Client {
            return Accepted { stream, address, seat: self.broker.take_seat() };
        }
        self.count_refusal(address);
        Accepted { stream, address, seat: None }
    }

    /// The next connection of the HTTP listener, which takes no seat.
    pub async fn accept_http(&self, listener: &TcpListener) -> (TcpStream, SocketAddr) {
        let (stream, address, _) = self.accept_with_room(listener, Room::Http).await;
        (stream, address)
    }

    /// The next socket that has the `least` room; others are closed. Errors are waited out.
    async fn accept_with_room(
        &self,
        listener: &TcpListener,
        least: Room,
    ) -> (TcpStream, SocketAddr, Room) {
        loop {
            match listener.accept().await {
                Ok((stream, address)) => {
                    let room = descriptors::room_for(&stream, self.broker.vpns().count());
                    if room >= least {
                        // A socket that refuses these has closed, which its first read finds.
                        _ = tune(&stream);
                        return (stream, address, room);
                    }
                    self.count_refusal(address);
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

    fn count_refusal(&self, address: SocketAddr) {
        let error = "Too many open files: the rest are kept for the stores";
        self.broker.monitor().limit("open_files", || json!({"address": address, "error": error}));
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
