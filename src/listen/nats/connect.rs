//! What a CONNECT says.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::parse::ParseError;
use crate::broker::Credentials;

/// How a client wants to be served.
#[derive(Clone, Debug, PartialEq)]
pub struct Options {
    pub verbose: bool,
    pub echo: bool,
    pub headers: bool,
    no_responders: bool,
    /// From 1, the client takes further INFOs.
    pub protocol: i64,
    pub name: String,
    /// From Tickwell's own OpenMAMA bridge.
    pub openmama: Option<super::mama::Terms>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            verbose: true,
            echo: true,
            headers: false,
            no_responders: false,
            protocol: 0,
            name: String::new(),
            openmama: None,
        }
    }
}

/// Whom a client claims to be. What it leaves out is empty.
#[derive(Default)]
pub struct Claim {
    user: String,
    pass: String,
    auth_token: String,
    nkey: String,
    sig: String,
    jwt: String,
}

impl Options {
    /// Takes over what a CONNECT's JSON sets, as nats-server does: keys in any case, the last of a
    /// repeated key, and `null` for no change.
    pub fn read(&mut self, json: &[u8]) -> Result<Claim, ParseError> {
        let object: Map<String, Value> =
            serde_json::from_slice(json).or(Err(ParseError::Malformed))?;
        let mut claim = Claim::default();
        for (key, value) in object.into_iter().filter(|(_, value)| !value.is_null()) {
            match key.to_ascii_lowercase().as_str() {
                "verbose" => self.verbose = typed(value)?,
                "echo" => self.echo = typed(value)?,
                "headers" => self.headers = typed(value)?,
                "no_responders" => self.no_responders = typed(value)?,
                "protocol" => self.protocol = value.as_i64().unwrap_or(0),
                "name" => self.name = typed(value)?,
                "openmama" => self.openmama = typed(value)?,
                "user" => claim.user = typed(value)?,
                "pass" => claim.pass = typed(value)?,
                "auth_token" => claim.auth_token = typed(value)?,
                "nkey" => claim.nkey = typed(value)?,
                "sig" => claim.sig = typed(value)?,
                "jwt" => claim.jwt = typed(value)?,
                _ => {}
            }
        }
        Ok(claim)
    }

    /// The status that says so is a header.
    pub fn hears_of_no_responders(&self) -> bool {
        self.no_responders && self.headers
    }
}

fn typed<T: DeserializeOwned>(value: Value) -> Result<T, ParseError> {
    serde_json::from_value(value).or(Err(ParseError::Malformed))
}

impl Claim {
    pub fn credentials<'a>(&'a self, nonce: &'a str) -> Credentials<'a> {
        if !self.user.is_empty() && !self.pass.is_empty() {
            Credentials::password(&self.user, &self.pass)
        } else if !self.jwt.is_empty() {
            Credentials::Jwt
        } else if !self.nkey.is_empty() {
            Credentials::Nkey { key: &self.nkey, signature: &self.sig, nonce }
        } else if !self.auth_token.is_empty() {
            Credentials::Token(&self.auth_token)
        } else {
            Credentials::password(&self.user, &self.pass)
        }
    }
}

/// Reading the same CONNECT again changes nothing.
#[cfg(any(test, fuzzing))]
pub fn fuzz(bytes: &[u8]) {
    let mut options = Options::default();
    if options.read(bytes).is_ok() {
        let first = options.clone();
        assert!(options.read(bytes).is_ok());
        assert_eq!(options, first);
    }
}

#[cfg(test)]
mod tests {
    proptest::proptest! {
        #![proptest_config(crate::seeded(256))]
        #[test]
        fn a_repeated_connect_changes_nothing(
            json in r#"\{("(echo|ECHO|name|protocol|x)":(null|true|false|1|"a"),){0,4}"y":0\}"#,
        ) {
            super::fuzz(json.as_bytes());
        }
    }
}
