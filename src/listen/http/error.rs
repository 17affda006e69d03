//! The one shape of every refusal.

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use utoipa::ToSchema;

use crate::broker::Refusal;

/// More than axum ever says of a request that it turns away.
const MAX_REJECTION_LEN: usize = 256 << 10;

#[derive(Serialize, ToSchema)]
pub struct ApiError {
    #[serde(skip)]
    status: StatusCode,
    #[schema(inline)]
    error: Cause,
}

#[derive(Serialize, ToSchema)]
struct Cause {
    /// Stable, for programs.
    code: &'static str,
    /// For people.
    message: String,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl ToString) -> Self {
        Self { status, error: Cause { code, message: message.to_string() } }
    }

    pub fn bad_request(message: impl ToString) -> Self {
        Refusal::BadRequest(message.to_string()).into()
    }

    pub fn internal(error: impl ToString) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "internal", error)
    }
}

impl From<Refusal> for ApiError {
    fn from(refusal: Refusal) -> Self {
        let status = match refusal.code() {
            "not-permitted" => StatusCode::FORBIDDEN,
            "not-found" | "no-history" => StatusCode::NOT_FOUND,
            "limit" | "unavailable" => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::BAD_REQUEST,
        };
        Self::new(status, refusal.code(), refusal)
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.status, Json(self)).into_response()
    }
}

pub async fn no_such_path() -> ApiError {
    Refusal::NotFound("path").into()
}

/// axum's own refusals, of a bad query, path or method, are plain text.
pub async fn in_one_shape(response: Response) -> Response {
    let kind = response.headers().get(header::CONTENT_TYPE);
    if !response.status().is_client_error() || kind.is_some_and(|kind| kind == "application/json") {
        return response;
    }
    let (mut head, body) = response.into_parts();
    let text = axum::body::to_bytes(body, MAX_REJECTION_LEN).await.unwrap_or_default();
    let message = match &text[..] {
        [] => head.status.canonical_reason().unwrap_or_default().to_lowercase(),
        text => String::from_utf8_lossy(text).into_owned(),
    };
    head.headers.remove(header::CONTENT_TYPE);
    head.headers.remove(header::CONTENT_LENGTH);
    (head.status, head.headers, ApiError::bad_request(message)).into_response()
}
