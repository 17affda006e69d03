//! Who gets past the door: not another site's pages, and not a caller without a login.
//! What a caller may then see or do is the broker's to decide.

use std::net::IpAddr;
use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};

use super::error::ApiError;
use super::{Ends, Site};
use crate::broker::{Account, Counter, LoginRefused};
use crate::settings::Listen;

/// The names that are this listener's own. A page whose name was pointed at it by its author's
/// DNS comes with another.
pub struct Hosts(Vec<String>);

impl Hosts {
    pub fn new(listen: &Listen) -> Self {
        let listening = listen.http.as_deref().and_then(|address| address.rsplit_once(':'));
        let mut names = listen.http_hosts.clone();
        names.extend(listening.map(|(host, _)| host.to_lowercase()));
        names.push("localhost".to_owned());
        Self(names)
    }

    /// Beyond loopback any IP address will do, as a translated one cannot be known here.
    fn include(&self, host: &str, reached_at: IpAddr) -> bool {
        let Ok(authority) = host.parse::<Authority>() else { return false };
        let name = authority.host().to_lowercase();
        let is_loopback = |address: IpAddr| address.to_canonical().is_loopback();
        let own_address = |address| is_loopback(address) || !is_loopback(reached_at);
        !host.contains('@')
            && (self.0.contains(&name)
                || name.trim_matches(['[', ']']).parse().is_ok_and(own_address))
    }

    /// What makes a request foreign, if anything does.
    fn objection(&self, headers: &HeaderMap, reached_at: IpAddr) -> Option<&'static str> {
        let host = headers.get(header::HOST).and_then(|host| host.to_str().ok());
        let Some(host) = host.filter(|host| self.include(host, reached_at)) else {
            return Some("the Host header does not name this broker; see listen.http_hosts");
        };
        // Either scheme, because a proxy in front may have ended the TLS.
        let own = ["http", "https"].map(|scheme| format!("{scheme}://{host}"));
        let is_own =
            |origin: &[u8]| own.iter().any(|own| origin.eq_ignore_ascii_case(own.as_bytes()));
        let foreign =
            headers.get_all(header::ORIGIN).iter().any(|origin| !is_own(origin.as_bytes()));
        foreign.then_some("the Origin header is another site's")
    }
}

/// Refuses the request, or passes it on with its caller's [`Account`].
pub async fn admit(
    State(site): State<Arc<Site>>,
    Extension(ends): Extension<Ends>,
    mut request: Request,
    next: Next,
) -> Response {
    if let Some(objection) = site.hosts.objection(request.headers(), ends.local.ip()) {
        site.context.broker.monitor().add(Counter::Denied, 1);
        return ApiError::new(StatusCode::FORBIDDEN, "not-permitted", objection).into_response();
    }
    match log_in(&site, request.headers(), ends).await {
        Ok(account) => {
            request.extensions_mut().insert(account);
            next.run(request).await
        }
        Err(refused) => {
            let challenge =
                (header::WWW_AUTHENTICATE, r#"Basic realm="Tickwell", charset="UTF-8""#);
            let error = ApiError::new(StatusCode::UNAUTHORIZED, "login-refused", refused);
            ([challenge], error).into_response()
        }
    }
}

async fn log_in(
    site: &Site,
    headers: &HeaderMap,
    ends: Ends,
) -> Result<Arc<Account>, LoginRefused> {
    let (broker, given) = (&site.context.broker, basic_credentials(headers));
    // A browser always tries without a password first, which is not a failed login.
    if given.is_none() && broker.requires_login() {
        return Err(LoginRefused);
    }
    let given = given.unwrap_or_default();
    let (user, password) = given.split_once(':').unwrap_or((&given, ""));
    broker.login(user, password, &ends.peer.to_string()).await
}

/// `user:password`.
fn basic_credentials(headers: &HeaderMap) -> Option<String> {
    let (scheme, encoded) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    let decoded = BASE64_STANDARD.decode(encoded.trim()).ok()?;
    String::from_utf8(decoded).ok().filter(|_| scheme.eq_ignore_ascii_case("basic"))
}

/// Tells a browser to run only the console's own scripts, to reach no other host, to guess no
/// payload's type, and to keep no copy of licensed data.
pub async fn confine(response: Response) -> impl IntoResponse {
    let policy = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
    let headers = [
        (header::CONTENT_SECURITY_POLICY, policy),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    (headers, response)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_is_ours_by_name_or_by_address() {
        let http = Some("Broker.example:80".to_owned());
        let hosts = Hosts::new(&Listen {
            http,
            http_hosts: vec!["md.example".into()],
            ..Listen::default()
        });
        let (loopback, outside) = ([127, 0, 0, 1].into(), [192, 0, 2, 1].into());
        for (host, on_loopback, from_outside) in [
            ("LOCALHOST:1", true, true),
            ("[::1]:1", true, true),
            ("broker.example", true, true),
            ("md.example:8222", true, true),
            ("198.51.100.7:1", false, true),
            ("127.0.0.1.other.example", false, false),
            ("other.example@localhost", false, false),
            ("", false, false),
        ] {
            let verdicts = (hosts.include(host, loopback), hosts.include(host, outside));
            assert_eq!(verdicts, (on_loopback, from_outside), "{host}");
        }
    }
}
