//! Nodes on real nats-servers.

mod bridge;
mod chaos;
mod deleting;
mod events;
mod groups;
mod history;
mod intact;
mod joining;
mod login;
mod loss;
pub mod moving;
mod order;
mod outages;
mod proxy;
mod released;
pub mod replicated;
mod requests;
mod servers;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde_json::{Value, json};

use crate::support::{Broker, Client, Message, NatsServer, wait_for, wait_until};

/// A node on the bus at `url`. `more` goes on in the `[bus]` table, and may open others.
fn start_node(name: &str, url: &str, more: &str) -> Broker {
    Broker::start(&node_settings(name, &[url.into()], more))
}

fn node_settings(name: &str, urls: &[String], more: &str) -> String {
    format!("name = {name:?}\n[bus]\nservers = {urls:?}\n{more}")
}

/// Nodes `a`, `b`, … with one URL and one set of settings each, once all serve and know each other.
fn start_nodes<const N: usize>(each: [(&str, &str); N]) -> [Broker; N] {
    let mut names = ["a", "b", "c"].into_iter();
    let nodes = each.map(|(url, more)| start_node(names.next().unwrap(), url, more));
    nodes.iter().for_each(|node| wait_until_serving(node, N));
    nodes
}

/// A nats-server that takes routes, and makes one to each of `routes`.
fn start_server(routes: &[std::net::SocketAddr]) -> NatsServer {
    let routes: Vec<_> = routes.iter().map(|address| format!("nats://{address}")).collect();
    let routes = routes.join(",");
    let mut args = vec!["--cluster_name", "test", "--cluster", "nats://127.0.0.1:-1"];
    if !routes.is_empty() {
        args.extend(["--routes", &routes]);
    }
    let server = NatsServer::start_with(&args);
    wait_until("a route", || routes.is_empty() || server.process.stderr().contains("Route conn"));
    server
}

/// Settings for a user whose password is `pw`. Its hash is cheap, as a debug build's argon2 is slow.
fn user(name: &str) -> String {
    use argon2::{Algorithm, Argon2, Params, PasswordHasher, Version};
    let params = Params::new(8, 1, 1, None).unwrap();
    let hash = Argon2::new(Algorithm::Argon2id, Version::V0x13, params).hash_password(b"pw");
    format!("[users.{name}]\npassword = \"{}\"\n", hash.unwrap())
}

fn instances(node: &Broker) -> Vec<Value> {
    serde_json::from_value(node.client().request("$TICKWELL.instances", "").json()).unwrap()
}

fn counter(node: &Broker, name: &str) -> u64 {
    node.client().request("$TICKWELL.stats", "").json()["counters"][name].as_u64().unwrap()
}

#[track_caller]
fn wait_until_serving(node: &Broker, count: usize) {
    let serving = || instances(node).iter().filter(|i| i["state"] == "serving").count();
    wait_until("the instances to serve", || serving() == count);
}

/// An INITIAL at 1, or else a QUOTE. The price is the number.
fn quote(seq: u64) -> String {
    let kind = if seq == 1 { "INITIAL" } else { "QUOTE" };
    json!({"MdMsgType": kind, "MdSeqNum": seq, "wBidPrice": seq}).to_string()
}

/// An image with no number.
fn recap(price: u64) -> String {
    json!({"MdMsgType": "RECAP", "wBidPrice": price}).to_string()
}

fn publish(client: &mut Client, subject: &str, payload: &str) {
    client.publish(subject, payload);
    client.flush();
}

/// Waits until a `$GET` has this `Tickwell-Cache` header and, if given, this price.
#[track_caller]
fn wait_for_image(client: &mut Client, subject: &str, mark: &str, price: Option<u64>) -> Message {
    wait_for(&format!("{subject} to be {mark} at {price:?}"), || {
        let reply = client.request(&format!("$GET.{subject}"), "");
        let is_it = reply.header("Tickwell-Cache") == Some(mark)
            && price.is_none_or(|price| reply.json()["wBidPrice"] == price);
        is_it.then_some(reply)
    })
}

/// The images in the answer to a `$CACHE` request, and its last reply.
fn gather(client: &mut Client, name: &str, body: &str) -> (Vec<Message>, Message) {
    let inbox = format!("_INBOX.{}", fastrand::u64(..));
    client.subscribe(&inbox);
    client.publish_with(&format!("$CACHE.{name}"), Some(&inbox), &[], body);
    let mut images = Vec::new();
    loop {
        match client.message() {
            image if image.header("Tickwell-Subject").is_some() => images.push(image),
            last => return (images, last),
        }
    }
}

/// Tells a test's threads that it is over, also when it fails.
struct Ending<'a>(&'a AtomicBool);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}
