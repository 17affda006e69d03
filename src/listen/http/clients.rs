//! `/api/v1/connections` and `/api/v1/sessions`. A user who is no admin sees only its own.

use axum::Json;
use axum::extract::{Path, Query};
use axum::http::StatusCode;
use serde::Deserialize;
use utoipa::IntoParams;

use super::api::{Answer, Caller};
use super::error::ApiError;
use super::page::{Page, Paging};
use crate::broker::report::{ConnectionReport, SessionOrder, SessionReport};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct ConnectionQuery {
    /// Text in the name, the user, the address, the protocol or the id, in either case.
    contains: Option<String>,
    /// The `next` of the page before.
    after: Option<String>,
    /// Items on a page: 100 by default, at most 10,000.
    limit: Option<usize>,
}

/// Every connection, publishers too: those that wait for a slow session, and then the oldest first.
#[utoipa::path(get, path = "/api/v1/connections", params(ConnectionQuery),
    responses((status = 200, body = Page<ConnectionReport>)))]
pub async fn connections(
    caller: Caller,
    Query(query): Query<ConnectionQuery>,
) -> Answer<Page<ConnectionReport>> {
    let ConnectionQuery { contains, after, limit } = query;
    let found = caller.ask(move |admin| Ok(admin.connections(contains.as_deref()))).await?;
    Paging { after, limit }.cut(found).map(Json)
}

/// Closes a connection. For admins.
#[utoipa::path(delete, path = "/api/v1/connections/{id}", params(("id" = u64, Path)),
    responses((status = 204, description = "Closed")))]
pub async fn close_connection(caller: Caller, Path(id): Path<u64>) -> Result<StatusCode, ApiError> {
    caller.ask(move |admin| admin.close_connection(id)).await.map(|()| StatusCode::NO_CONTENT)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct SessionQuery {
    /// Text in what it is subscribed to, in its id or in what names its connection, in either case.
    contains: Option<String>,
    #[param(inline)]
    sort: Option<SessionOrder>,
    /// The `next` of the page before.
    after: Option<String>,
    /// Items on a page: 100 by default, at most 10,000.
    limit: Option<usize>,
}

/// The sessions, by default the slowest first.
#[utoipa::path(get, path = "/api/v1/sessions", params(SessionQuery),
    responses((status = 200, body = Page<SessionReport>)))]
pub async fn sessions(
    caller: Caller,
    Query(query): Query<SessionQuery>,
) -> Answer<Page<SessionReport>> {
    let SessionQuery { contains, sort, after, limit } = query;
    let found = caller
        .ask(move |admin| Ok(admin.sessions(contains.as_deref(), sort.unwrap_or_default())))
        .await?;
    Paging { after, limit }.cut(found).map(Json)
}

/// Closes the connection that a session belongs to. For admins.
#[utoipa::path(delete, path = "/api/v1/sessions/{id}", params(("id" = u64, Path)),
    responses((status = 204, description = "Closed")))]
pub async fn close_session(caller: Caller, Path(id): Path<u64>) -> Result<StatusCode, ApiError> {
    caller.ask(move |admin| admin.close_session(id)).await.map(|()| StatusCode::NO_CONTENT)
}

/// All that a session is subscribed to, in order.
#[utoipa::path(get, path = "/api/v1/sessions/{id}/patterns", params(("id" = u64, Path), Paging),
    responses((status = 200, body = Page<String>)))]
pub async fn patterns(
    caller: Caller,
    Path(id): Path<u64>,
    Query(paging): Query<Paging>,
) -> Answer<Page<String>> {
    paging.cut(caller.ask(move |admin| admin.patterns(id)).await?).map(Json)
}
