//! A cluster of nats-servers with JetStream, each of which can come back on its own ports and files.

use std::net::Ipv4Addr;

use serde_json::Value;
use tempfile::TempDir;

use crate::support::{Message, NatsServer, own_host, wait_until};

pub struct Servers {
    pub all: Vec<NatsServer>,
    host: Ipv4Addr,
    count: usize,
    dir: TempDir,
}

impl Servers {
    pub fn start(count: usize) -> Self {
        Self::start_with(count, "")
    }

    /// `jetstream` goes into that block of each server's settings.
    pub fn start_with(count: usize, jetstream: &str) -> Self {
        let (host, dir) = (own_host(), TempDir::new().unwrap());
        let routes: Vec<_> = (0..count).map(|n| format!("nats://{host}:{}", 16_222 + n)).collect();
        for n in 0..count {
            let store = dir.path().join(n.to_string());
            let mut settings = format!(
                "server_name: s{n}\nlame_duck_grace_period: 2s\nlame_duck_duration: 30s
                jetstream {{ store_dir: {store:?}\n{jetstream}\n}}\n"
            );
            if count > 1 {
                settings += &format!(
                    "cluster {{ name: test, listen: '{host}:{}', routes: {routes:?} }}",
                    16_222 + n
                );
            }
            std::fs::write(store.with_extension("conf"), settings).unwrap();
        }
        let mut servers = Self { all: Vec::new(), host, count, dir };
        servers.all = (0..count).map(|n| servers.launch(n)).collect();
        servers
    }

    fn launch(&self, n: usize) -> NatsServer {
        let settings = self.dir.path().join(format!("{n}.conf"));
        let (host, port) = (self.host.to_string(), (14_222 + n).to_string());
        NatsServer::start_with(&["-c", settings.to_str().unwrap(), "-a", &host, "-p", &port])
    }

    /// Kills a server if it still runs, and starts it again.
    pub fn restart(&mut self, n: usize) {
        self.all[n].process.kill();
        self.all[n] = self.launch(n);
    }

    /// What JetStream says of the stream in which the nodes keep messages.
    pub fn stream_of_messages(&self) -> Value {
        let mut list = self.all[0].client().request("$JS.API.STREAM.LIST", "").json();
        let mut streams = list["streams"].as_array_mut().unwrap().iter_mut();
        streams.find(|it| it["config"]["name"].to_string().contains("MESSAGES")).unwrap().take()
    }

    /// A second fault before this would take the quorum away.
    #[track_caller]
    pub fn wait_until_replicas_are_current(&self) {
        let mut client = self.all[0].client();
        client.subscribe("streams");
        // Without a leader nobody answers, so this does not wait for an answer.
        wait_until("the replicas to be current", || {
            client.publish_with("$JS.API.STREAM.LIST", Some("streams"), &[], "");
            let lists = client.drain().into_iter().filter(|reply| reply.status.is_none());
            let current = |list: Message| list.text().matches(r#""current":true"#).count();
            lists.map(current).any(|followers| followers == 2 * (self.count - 1))
        });
    }

    pub fn urls(&self) -> Vec<String> {
        (0..self.count).map(|n| self.all[n].url()).collect()
    }
}
