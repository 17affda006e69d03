//! `/api/v1` and `/healthz`, with their OpenAPI description.

use std::sync::Arc;

use axum::extract::{FromRequestParts, Path, Query, State};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::response::{AppendHeaders, IntoResponse, Response};
use axum::routing::{delete, get, post};
use axum::{Extension, Json, Router};
use serde::{Deserialize, Serialize};
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::{IntoParams, OpenApi, ToSchema};

use super::error::ApiError;
use super::page::{Page, Paging, checked_limit};
use super::{Site, clients};
use crate::broker::admin::{Admin, EventSearch};
use crate::broker::report::{
    DurableReport, EventReport, Health, ImageReport, ImageSearch, InstanceReport, PoolsReport,
    Retried, Stats,
};
use crate::broker::{Account, Refusal, headers};
use crate::cache::Serving;
use crate::market::Encoding;
use crate::market::view::View;
use crate::moment::Moment;

pub type Answer<T> = Result<Json<T>, ApiError>;

pub fn routes() -> Router<Arc<Site>> {
    let routes = Router::new()
        .route("/openapi.json", get(|| async { Json(description()) }))
        .route("/stats", get(stats))
        .route("/user", get(user))
        .route("/connections", get(clients::connections))
        .route("/connections/{id}", delete(clients::close_connection))
        .route("/sessions", get(clients::sessions))
        .route("/sessions/{id}", delete(clients::close_session))
        .route("/sessions/{id}/patterns", get(clients::patterns))
        .route("/images", get(images))
        .route("/images/{*subject}", get(image).delete(delete_images))
        .route("/history/{*subject}", get(super::history::messages))
        .route("/recaps/{*subject}", post(recap))
        .route("/durables", get(durables))
        .route("/durables/{*name}", delete(delete_durable))
        .route("/dead-letters/retry", post(retry_dead_letters))
        .route("/instances", get(instances))
        .route("/events", get(events))
        .route("/pools", get(pools));
    Router::new().nest("/api/v1", routes)
}

#[derive(OpenApi)]
#[openapi(
    info(title = "Tickwell", description = "Each answer covers the caller's VPN and rights."),
    paths(
        health, stats, user, clients::connections, clients::close_connection, clients::sessions,
        clients::close_session, clients::patterns, images, image, delete_images,
        super::history::messages, recap, durables,
        delete_durable, retry_dead_letters, instances, events, pools
    ),
    components(schemas(ApiError)),
    security((), ("basic" = []), ("bearer" = []))
)]
struct Description;

/// The derived description, with what all operations share.
fn description() -> utoipa::openapi::OpenApi {
    use utoipa::openapi::{Content, Ref, ResponseBuilder};
    let mut description = Description::openapi();
    description.info.license = None;
    for (name, scheme) in [("basic", HttpAuthScheme::Basic), ("bearer", HttpAuthScheme::Bearer)] {
        let scheme = SecurityScheme::Http(Http::new(scheme));
        description.components.get_or_insert_default().add_security_scheme(name, scheme);
    }
    let error = Content::new(Some(Ref::from_schema_name("ApiError")));
    let refusal = ResponseBuilder::new().description("Refused").content("application/json", error);
    let refusal = refusal.build();
    for path in description.paths.paths.values_mut() {
        for operation in [&mut path.get, &mut path.post, &mut path.delete].into_iter().flatten() {
            operation.responses.responses.insert("default".into(), refusal.clone().into());
        }
    }
    description
}

/// Whoever the gate let in.
pub struct Caller {
    pub site: Arc<Site>,
    pub account: Arc<Account>,
}

impl FromRequestParts<Arc<Site>> for Caller {
    type Rejection = axum::extract::rejection::ExtensionRejection;

    async fn from_request_parts(
        parts: &mut Parts,
        site: &Arc<Site>,
    ) -> Result<Self, Self::Rejection> {
        let Extension(account) = Extension::from_request_parts(parts, site).await?;
        Ok(Self { site: site.clone(), account })
    }
}

impl Caller {
    pub fn admin(&self) -> Admin {
        Admin::new(self.site.context.broker.vpn_of(&self.account).clone(), self.account.clone())
    }

    /// Runs `work` off the routing threads.
    pub async fn ask<T: Send + 'static>(
        &self,
        work: impl FnOnce(Admin) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, ApiError> {
        let turn = self.site.reports.clone().acquire_owned().await.map_err(ApiError::internal)?;
        let admin = self.admin();
        let done = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            work(admin)
        });
        Ok(done.await.map_err(ApiError::internal)??)
    }
}

#[derive(Serialize, ToSchema)]
struct Status {
    status: Health,
}

/// Whether every VPN's caches answer. It takes no login.
#[utoipa::path(get, path = "/healthz", security(()), responses(
    (status = 200, body = Status, description = "Serving"),
    (status = 503, body = Status, description = "Copying from a peer, or stopped on a loss"),
))]
pub async fn health(State(site): State<Arc<Site>>) -> impl IntoResponse {
    let mut healths = site.context.broker.vpns().map(|vpn| vpn.health());
    match healths.find(|&health| health != Health::Serving) {
        Some(status) => (StatusCode::SERVICE_UNAVAILABLE, Json(Status { status })),
        None => (StatusCode::OK, Json(Status { status: Health::Serving })),
    }
}

/// Totals and counters.
#[utoipa::path(get, path = "/api/v1/stats", responses((status = 200, body = Stats)))]
async fn stats(caller: Caller) -> Answer<Stats> {
    caller.ask(|admin| Ok(admin.stats())).await.map(Json)
}

#[derive(Serialize, ToSchema)]
struct UserReport {
    /// Empty when there are no users.
    name: String,
    admin: bool,
}

/// The caller.
#[utoipa::path(get, path = "/api/v1/user", responses((status = 200, body = UserReport)))]
async fn user(caller: Caller) -> Json<UserReport> {
    Json(UserReport { name: caller.account.name.clone(), admin: caller.admin().is_admin() })
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct Search {
    /// A subject pattern, such as `md.*.USD`.
    pattern: Option<String>,
    /// Text that the subject contains, in either case.
    contains: Option<String>,
    /// Only the suspect ones.
    suspect: Option<bool>,
    /// Only those whose image matches this expression, such as `wBidSize >= 1000`.
    r#where: Option<String>,
    /// The `next` of the page before.
    after: Option<String>,
    /// Items on a page: 100 by default, at most 10,000.
    limit: Option<usize>,
}

/// The cached subjects, in order.
#[utoipa::path(get, path = "/api/v1/images", params(Search),
    responses((status = 200, body = Page<ImageReport>)))]
async fn images(caller: Caller, Query(search): Query<Search>) -> Answer<Page<ImageReport>> {
    let Search { pattern, contains, suspect, r#where: filter, after, limit } = search;
    let (suspect, limit) = (suspect.unwrap_or(false), Some(checked_limit(limit)?));
    let search = ImageSearch { pattern, contains, suspect, filter, after, limit };
    let found = caller.ask(move |admin| admin.images(&search)).await?;
    Ok(Json(Page { items: found.images, total: found.total, next: found.next }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct ViewQuery {
    /// In the normal form, which `fields` and `depth` imply.
    normal: Option<bool>,
    /// Only these fields, such as `wBidPrice,wAskPrice`.
    fields: Option<String>,
    /// Only a book's best levels, this many a side.
    depth: Option<usize>,
    /// As it was at this time: RFC 3339, Unix milliseconds, or a time ago such as `-5m`.
    #[param(value_type = Option<String>)]
    at: Option<Moment>,
}

impl ViewQuery {
    fn view(&self) -> Result<Option<std::sync::Arc<View>>, Refusal> {
        // The `+` that `$SUB` puts between names is a space in a query string.
        let names = |list: &str| list.split([',', ' ', '+']).map(String::from).collect::<Vec<_>>();
        let fields = self.fields.as_deref().map(names);
        View::if_asked(self.normal == Some(true), fields.as_deref(), self.depth, None)
            .map_err(|error| Refusal::BadRequest(error.to_string()))
    }
}

/// One subject's image as JSON, marked as a reply to `$GET` is.
#[utoipa::path(get, path = "/api/v1/images/{subject}", params(("subject" = String, Path), ViewQuery),
    responses((status = 200, body = Object, description = "The image's fields", headers(
        ("Tickwell-Cache" = String, description = "`ok` or `suspect`"),
        ("Tickwell-Reason" = String, description = "Why it is suspect"),
        ("Tickwell-Time" = String, description = "With `at`, the time that it is of"),
    ))))]
async fn image(
    caller: Caller,
    Path(subject): Path<String>,
    Query(asked): Query<ViewQuery>,
) -> Result<Response, ApiError> {
    let view = asked.view()?;
    caller.admin().audit_request("get", &subject)?;
    let found = match asked.at {
        Some(at) => {
            let past = caller.admin().image_at(subject.as_bytes(), at).await?;
            past.serve(view.as_deref(), Serving { format: Some(Encoding::Json), as_recap: false })
        }
        None => {
            caller
                .ask(move |admin| admin.image_in(view.as_deref(), &subject, Some(Encoding::Json)))
                .await?
        }
    };
    let Some(made) = found else {
        let error =
            ApiError::new(StatusCode::NOT_FOUND, "no-data", "the cache holds no such image");
        return Ok(([("tickwell-cache", "no-data")], error).into_response());
    };
    let (block, payload) = (made.headers, made.payloads);
    // The `raw` plug-in keeps any bytes.
    let is_json = serde_json::from_slice::<serde::de::IgnoredAny>(&payload).is_ok();
    let kind = if is_json { "application/json" } else { "application/octet-stream" };
    let marks =
        AppendHeaders(headers::lines(&block).filter(|(name, _)| name.starts_with("Tickwell-")));
    Ok(([(header::CONTENT_TYPE, kind)], marks, payload).into_response())
}

#[derive(Serialize, ToSchema)]
struct Deleted {
    deleted: u64,
}

/// Removes the image of a subject, or those of a pattern, as a DELETE would. For admins.
#[utoipa::path(delete, path = "/api/v1/images/{subject}", params(("subject" = String, Path)),
    responses((status = 200, body = Deleted)))]
async fn delete_images(caller: Caller, Path(pattern): Path<String>) -> Answer<Deleted> {
    match caller.ask(move |admin| admin.delete_images(&pattern)).await? {
        0 => Err(Refusal::NotFound("image").into()),
        deleted => Ok(Json(Deleted { deleted })),
    }
}

#[derive(Serialize, ToSchema)]
struct RecapAsked {
    /// Whether any publisher listens for the request.
    heard: bool,
}

/// Asks a subject's publisher for a recap. For admins.
#[utoipa::path(post, path = "/api/v1/recaps/{subject}", params(("subject" = String, Path)),
    responses((status = 200, body = RecapAsked)))]
async fn recap(caller: Caller, Path(subject): Path<String>) -> Answer<RecapAsked> {
    caller.ask(move |admin| admin.recap(&subject)).await.map(|heard| Json(RecapAsked { heard }))
}

/// The durable subscriptions and the queues. A user who is no admin sees only those that it may use.
#[utoipa::path(get, path = "/api/v1/durables", params(Paging),
    responses((status = 200, body = Page<DurableReport>)))]
async fn durables(caller: Caller, Query(paging): Query<Paging>) -> Answer<Page<DurableReport>> {
    paging.cut(caller.ask(|admin| Ok(admin.durables())).await?).map(Json)
}

/// Removes a durable subscription or a queue with its backlog. For admins.
#[utoipa::path(delete, path = "/api/v1/durables/{name}", params(("name" = String, Path)),
    responses((status = 204, description = "Removed")))]
async fn delete_durable(caller: Caller, Path(name): Path<String>) -> Result<StatusCode, ApiError> {
    // Its owner may remove it with the command, but every change over HTTP takes an admin.
    let removal =
        move |admin: Admin| admin.require_admin().and_then(|()| admin.delete_durable(&name));
    caller.ask(removal).await.map(|()| StatusCode::NO_CONTENT)
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct RetryQuery {
    /// Only those of this durable or queue.
    from: Option<String>,
}

/// Moves dead letters back to the durables and queues that they left. For admins.
#[utoipa::path(post, path = "/api/v1/dead-letters/retry", params(RetryQuery),
    responses((status = 200, body = Retried)))]
async fn retry_dead_letters(caller: Caller, Query(query): Query<RetryQuery>) -> Answer<Retried> {
    caller.ask(move |admin| admin.retry_dead_letters(query.from.as_deref())).await.map(Json)
}

/// The cache instances of this node and of its peers on the bus.
#[utoipa::path(get, path = "/api/v1/instances", params(Paging),
    responses((status = 200, body = Page<InstanceReport>)))]
async fn instances(caller: Caller, Query(paging): Query<Paging>) -> Answer<Page<InstanceReport>> {
    paging.cut(caller.ask(|admin| Ok(admin.instances())).await?).map(Json)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct EventQuery {
    /// Only those of this kind, such as `drop`.
    kind: Option<String>,
    /// Text in the kind, the node or any of the event's own values, in either case.
    contains: Option<String>,
    /// None later than this, in Unix milliseconds. It keeps the pages still.
    until: Option<u64>,
    /// The `next` of the page before.
    after: Option<String>,
    /// Items on a page: 100 by default, at most 10,000.
    limit: Option<usize>,
}

/// The latest events, newest first. For admins.
#[utoipa::path(get, path = "/api/v1/events", params(EventQuery),
    responses((status = 200, body = Page<EventReport>)))]
async fn events(caller: Caller, Query(query): Query<EventQuery>) -> Answer<Page<EventReport>> {
    let EventQuery { kind, contains, until, after, limit } = query;
    let events =
        caller.ask(move |admin| admin.events(&EventSearch { kind, contains, until })).await?;
    let Page { items, total, next } = Paging { after, limit }.cut(events)?;
    Ok(Json(Page { items: items.into_iter().map(Arc::unwrap_or_clone).collect(), total, next }))
}

/// The sizes of the images against the five buffer sizes.
#[utoipa::path(get, path = "/api/v1/pools", responses((status = 200, body = PoolsReport)))]
async fn pools(caller: Caller) -> Answer<PoolsReport> {
    caller.ask(|admin| Ok(admin.pools())).await.map(Json)
}
