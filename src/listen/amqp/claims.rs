//! The names that the connections of one VPN hold: client ids and temporary topics.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::destination::TEMPORARY_TOPIC_PREFIX;
use super::protocol::{Condition, Fault};
use crate::listen::random_token;

pub struct Claims {
    /// By the name of the container.
    containers: Mutex<HashMap<Box<[u8]>, Holders>>,
    /// How this node's temporary topics begin. Another node's are not its to judge.
    topic_prefix: String,
    /// With the connection that made each.
    topics: Mutex<HashMap<Box<[u8]>, u64>>,
}

struct Holders {
    count: usize,
    is_sole: bool,
}

/// A connection's hold on the name of its container, which is a JMS program's client id.
pub struct ClientId {
    pub claims: Arc<Claims>,
    pub name: Box<[u8]>,
}

/// Dropping it deletes the topic.
pub struct TemporaryTopic {
    claims: Arc<Claims>,
    pub subject: Box<[u8]>,
}

impl Claims {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            containers: Mutex::default(),
            topic_prefix: format!("{TEMPORARY_TOPIC_PREFIX}{}.", &random_token()[..8]),
            topics: Mutex::default(),
        })
    }

    /// Connections may share a name, unless one of them asks to be the sole one.
    pub fn client_id(self: &Arc<Self>, name: &[u8], is_sole: bool) -> Result<ClientId, Fault> {
        let mut containers = self.containers.lock();
        let holders = containers.entry(name.into()).or_insert(Holders { count: 0, is_sole });
        if holders.count > 0 && (is_sole || holders.is_sole) {
            let text = format!("the client id {:?} is in use", String::from_utf8_lossy(name));
            return Err(Fault::new(Condition::InvalidField, text));
        }
        holders.count += 1;
        Ok(ClientId { claims: self.clone(), name: name.into() })
    }

    pub fn temporary_topic(self: &Arc<Self>, connection: u64) -> TemporaryTopic {
        let subject: Box<[u8]> =
            format!("{}{}", self.topic_prefix, random_token()).as_bytes().into();
        self.topics.lock().insert(subject.clone(), connection);
        TemporaryTopic { claims: self.clone(), subject }
    }

    /// Refuses the subject of a temporary topic that has been deleted.
    pub fn check_exists(&self, subject: &[u8]) -> Result<(), Fault> {
        self.maker_of(subject).map(drop)
    }

    /// Refuses a temporary topic to every connection but the one that made it.
    pub fn check_consumer(&self, subject: &[u8], connection: u64) -> Result<(), Fault> {
        if self.maker_of(subject)?.is_some_and(|maker| maker != connection) {
            return Err(Fault::new(
                Condition::Unauthorized,
                "the temporary topic is another connection's",
            ));
        }
        Ok(())
    }

    /// `None` for a subject that is not one of this node's temporary topics.
    fn maker_of(&self, subject: &[u8]) -> Result<Option<u64>, Fault> {
        if !subject.starts_with(self.topic_prefix.as_bytes()) {
            return Ok(None);
        }
        let maker = self.topics.lock().get(subject).copied();
        maker
            .map(Some)
            .ok_or_else(|| Fault::new(Condition::NotFound, "there is no such temporary topic"))
    }
}

impl Drop for ClientId {
    fn drop(&mut self) {
        let mut containers = self.claims.containers.lock();
        let holders = containers.get_mut(&self.name).expect("this connection holds the name");
        holders.count -= 1;
        if holders.count == 0 {
            containers.remove(&self.name);
        }
    }
}

impl Drop for TemporaryTopic {
    fn drop(&mut self) {
        self.claims.topics.lock().remove(&self.subject);
    }
}
