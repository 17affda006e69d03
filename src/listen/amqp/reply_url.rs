//! Telling an OpenMAMA publisher how to come back with a reply.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::stream::Ends;
use crate::broker::Account;
use crate::listen::random_token;

const PASS_USER: &str = "tickwell-reply";

/// Passwords that the broker has made up, with the account that each stands for.
#[derive(Default)]
pub struct Passes(Mutex<HashMap<String, Arc<Account>>>);

impl Passes {
    pub fn account_for(&self, user: &str, password: &str) -> Option<Arc<Account>> {
        if user == PASS_USER { self.0.lock().get(password).cloned() } else { None }
    }
}

/// The broker's URL, as one client can reach it.
///
/// A stock program sends a reply by connecting afresh to the URL in the request. With users, that
/// URL must hold a login, and a real password is never sent. So it holds a random one, which
/// stands for this connection's user for as long as the connection lasts.
pub struct ReplyUrl {
    scheme: &'static str,
    host_and_port: String,
    account: Arc<Account>,
    passes: Arc<Passes>,
    pass: OnceLock<String>,
}

impl ReplyUrl {
    pub fn new(hostname: &[u8], ends: Ends, account: Arc<Account>, passes: Arc<Passes>) -> Self {
        let is_name = |name: &&str| {
            name.len() < 256
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte))
        };
        let host = str::from_utf8(hostname).ok().filter(is_name).filter(|name| !name.is_empty());
        let host_and_port =
            host.map_or(ends.local.to_string(), |host| format!("{host}:{}", ends.local.port()));
        let scheme = if ends.is_secure { "amqps" } else { "amqp" };
        Self { scheme, host_and_port, account, passes, pass: OnceLock::new() }
    }

    pub fn of(&self, address: &[u8]) -> Vec<u8> {
        let login = if self.account.name.is_empty() {
            String::new()
        } else {
            format!("{PASS_USER}:{}@", self.pass())
        };
        [format!("{}://{login}{}/", self.scheme, self.host_and_port).as_bytes(), address].concat()
    }

    fn pass(&self) -> &str {
        self.pass.get_or_init(|| {
            let pass = random_token();
            self.passes.0.lock().insert(pass.clone(), self.account.clone());
            pass
        })
    }
}

impl Drop for ReplyUrl {
    fn drop(&mut self) {
        self.pass.get().map(|pass| self.passes.0.lock().remove(pass));
    }
}
