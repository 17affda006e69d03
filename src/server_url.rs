//! The address of a nats-server, as NATS clients write it.

use std::str::FromStr;

use url::Url;

#[derive(Clone)]
pub struct ServerUrl(Url);

impl FromStr for ServerUrl {
    type Err = ();

    /// The scheme may be left out.
    fn from_str(text: &str) -> Result<Self, ()> {
        let scheme = if text.contains("://") { "" } else { "nats://" };
        let url = Url::parse(&format!("{scheme}{text}")).or(Err(()))?;
        ["nats", "tls", "ws", "wss"].contains(&url.scheme()).then_some(Self(url)).ok_or(())
    }
}

impl ServerUrl {
    /// An IPv6 address comes without its brackets.
    pub fn host(&self) -> &str {
        self.0.host_str().unwrap_or_default().trim_matches(['[', ']'])
    }

    pub fn port(&self) -> u16 {
        self.0.port_or_known_default().unwrap_or(4222)
    }

    pub fn asks_for_tls(&self) -> bool {
        self.0.scheme() == "tls"
    }

    /// A user and its password, or a token alone. They are still percent-encoded.
    pub fn login(&self) -> Option<(&str, Option<&str>)> {
        Some((self.0.username(), self.0.password())).filter(|(user, _)| !user.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_read_with_or_without_a_scheme_a_port_and_a_login() {
        let plain: ServerUrl = "bus.example".parse().unwrap();
        assert_eq!(
            (plain.host(), plain.port(), plain.asks_for_tls(), plain.login()),
            ("bus.example", 4222, false, None)
        );
        let full: ServerUrl = "tls://ann:hush@[::1]:7".parse().unwrap();
        assert_eq!(
            (full.host(), full.port(), full.asks_for_tls(), full.login()),
            ("::1", 7, true, Some(("ann", Some("hush"))))
        );
        assert!("http://bus.example".parse::<ServerUrl>().is_err());
    }
}
