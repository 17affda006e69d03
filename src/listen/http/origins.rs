//! Which sites' pages may use this listener, and what their browsers are told.

use std::net::IpAddr;
use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::error::ApiError;
use super::{Ends, Site};
use crate::broker::Counter;
use crate::settings::Listen;

/// The names that are this listener's own. A page whose name was pointed at it by its author's
/// DNS comes with another.
pub struct Hosts {
    names: Vec<String>,
    /// The other sites that `listen.http_origins` lets in.
    origins: Vec<String>,
}

impl Hosts {
    pub fn new(listen: &Listen) -> Self {
        let listening = listen.http.as_deref().and_then(|address| address.rsplit_once(':'));
        let mut names = listen.http_hosts.clone();
        names.extend(listening.map(|(host, _)| host.to_lowercase()));
        names.push("localhost".to_owned());
        Self { names, origins: listen.http_origins.clone() }
    }

    /// Beyond loopback any IP address will do, as a translated one cannot be known here.
    fn include(&self, host: &str, reached_at: IpAddr) -> bool {
        let Ok(authority) = host.parse::<Authority>() else { return false };
        let name = authority.host().to_lowercase();
        let is_loopback = |address: IpAddr| address.to_canonical().is_loopback();
        let own_address = |address| is_loopback(address) || !is_loopback(reached_at);
        !host.contains('@')
            && (self.names.contains(&name)
                || name.trim_matches(['[', ']']).parse().is_ok_and(own_address))
    }

    fn lists(&self, origin: &HeaderValue) -> bool {
        self.origins.iter().any(|listed| listed == origin)
    }

    /// What makes a request foreign, if anything does.
    fn objection(&self, headers: &HeaderMap, reached_at: IpAddr) -> Option<&'static str> {
        let host = headers.get(header::HOST).and_then(|host| host.to_str().ok());
        let Some(host) = host.filter(|host| self.include(host, reached_at)) else {
            return Some("the Host header does not name this broker; see listen.http_hosts");
        };
        // Either scheme, because a proxy in front may have ended the TLS.
        let own = ["http", "https"].map(|scheme| format!("{scheme}://{host}"));
        let is_welcome = |origin: &HeaderValue| {
            self.lists(origin)
                || own.iter().any(|own| origin.as_bytes().eq_ignore_ascii_case(own.as_bytes()))
        };
        let is_foreign = !headers.get_all(header::ORIGIN).iter().all(is_welcome);
        is_foreign.then_some("the Origin header is another site's; see listen.http_origins")
    }
}

/// Refuses a foreign request, and lets the page of a listed site read its answer.
pub async fn screen(
    State(site): State<Arc<Site>>,
    Extension(ends): Extension<Ends>,
    request: Request,
    next: Next,
) -> Response {
    let headers = request.headers();
    if let Some(objection) = site.hosts.objection(headers, ends.local.ip()) {
        site.context.broker.monitor().add(Counter::Denied, 1);
        return ApiError::new(StatusCode::FORBIDDEN, "not-permitted", objection).into_response();
    }
    let listed = headers.get(header::ORIGIN).filter(|origin| site.hosts.lists(origin));
    let Some(origin) = listed.cloned() else { return next.run(request).await };
    // A browser asks first, with no login, whether it may send one.
    let response = if request.method() == Method::OPTIONS {
        let allowed = [
            (header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST, DELETE"),
            (header::ACCESS_CONTROL_ALLOW_HEADERS, "Authorization, Content-Type, X-Requested-With"),
            (header::ACCESS_CONTROL_MAX_AGE, "600"),
        ];
        (StatusCode::NO_CONTENT, allowed).into_response()
    } else {
        next.run(request).await
    };
    let shared = [
        (header::ACCESS_CONTROL_EXPOSE_HEADERS, "Tickwell-Cache, Tickwell-Reason, Tickwell-Time"),
        (header::VARY, "Origin"),
    ];
    ([(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin)], shared, response).into_response()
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
