//! Logging a request in. What its caller may then see or do is the broker's to decide.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use super::error::ApiError;
use super::{Ends, Site};
use crate::broker::{Account, Credentials, LoginRefused, Refusal};

/// Refuses the request, or passes it on with its caller's [`Account`].
pub async fn admit(
    State(site): State<Arc<Site>>,
    Extension(ends): Extension<Ends>,
    mut request: Request,
    next: Next,
) -> Response {
    let audit_file = site.context.broker.resources.audit_file.as_ref();
    // Any request may add a line. The metrics are let through, since they say what is wrong.
    if audit_file.is_some_and(|file| file.is_full()) && request.uri().path() != "/metrics" {
        return ApiError::from(Refusal::Unaudited).into_response();
    }
    match log_in(&site, request.headers(), ends).await {
        Ok(account) => {
            let asked = (request.method().clone(), request.uri().clone());
            request.extensions_mut().insert(account.clone());
            let response = next.run(request).await;
            let audit = site.context.broker.vpn_of(&account).audit.as_ref();
            if let Some(audit) = audit.filter(|_| response.status() == StatusCode::FORBIDDEN) {
                let request = format!("{} {}", asked.0, asked.1.path());
                audit.write(
                    "refused",
                    &account.name,
                    json!({"request": request, "reason": "not permitted", "address": ends.peer}),
                );
            }
            response
        }
        Err(refused) => challenge(refused, request.headers()),
    }
}

pub async fn log_in(
    site: &Site,
    headers: &HeaderMap,
    ends: Ends,
) -> Result<Arc<Account>, LoginRefused> {
    let broker = &site.context.broker;
    let given = headers.get(header::AUTHORIZATION).map(|given| given.to_str().unwrap_or_default());
    let (scheme, text) = given.and_then(|given| given.split_once(' ')).unwrap_or_default();
    let pair =
        BASE64_STANDARD.decode(text.trim()).ok().and_then(|pair| String::from_utf8(pair).ok());
    let credentials = match &pair {
        // A browser always tries without a password first, which is not a failed login.
        _ if given.is_none() && broker.requires_login() => return Err(LoginRefused::Wrong),
        _ if scheme.eq_ignore_ascii_case("bearer") => Credentials::Token(text.trim()),
        Some(pair) if scheme.eq_ignore_ascii_case("basic") => {
            let (user, password) = pair.split_once(':').unwrap_or((pair, ""));
            Credentials::password(user, password)
        }
        // A login that cannot be read must not pass for none.
        _ if given.is_some() && broker.has_users() => return Err(LoginRefused::Wrong),
        _ => Credentials::None,
    };
    broker.authenticate(credentials, &ends.peer.to_string()).await
}

/// The answer to a refused login. `Basic` makes a browser show its own password box, which a page
/// with a sign-in form prevents by sending `X-Requested-With`.
pub fn challenge(refused: LoginRefused, headers: &HeaderMap) -> Response {
    let scheme = match headers.contains_key("x-requested-with") {
        true => r#"Bearer realm="Tickwell""#,
        false => r#"Basic realm="Tickwell", charset="UTF-8""#,
    };
    let error = ApiError::new(StatusCode::UNAUTHORIZED, "login-refused", refused);
    ([(header::WWW_AUTHENTICATE, scheme)], error).into_response()
}
