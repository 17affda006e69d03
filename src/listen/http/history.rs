//! `/api/v1/history`: what `$HISTORY` answers, as one JSON object.

use axum::Json;
use axum::extract::{Path, Query};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use utoipa::{IntoParams, ToSchema};

use super::api::Caller;
use super::error::ApiError;
use crate::broker::headers;
use crate::broker::history::{Found, Question, TIME_HEADER};
use crate::market::Encoding;
use crate::moment::Moment;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct Asked {
    /// Only the last so many that match.
    last: Option<usize>,
    /// RFC 3339, Unix milliseconds, or a time ago such as `-5m`. By default, the oldest that is kept.
    #[param(value_type = Option<String>)]
    from: Option<Moment>,
    /// By default, now.
    #[param(value_type = Option<String>)]
    to: Option<Moment>,
    /// Only the messages that match this expression, such as `MdMsgType = 'TRADE'`.
    r#where: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct Messages {
    /// Oldest first. A message has `time`, and `fields` or else `base64`. An event has `event`, and
    /// the last item is `end-of-history`.
    #[schema(value_type = Vec<Object>)]
    items: Vec<Box<RawValue>>,
}

#[derive(Serialize)]
struct Line<'a> {
    time: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    fields: Option<&'a RawValue>,
    /// The `raw` plug-in keeps any bytes.
    #[serde(skip_serializing_if = "Option::is_none")]
    base64: Option<String>,
}

/// A subject's messages from history, with the events among them.
#[utoipa::path(get, path = "/api/v1/history/{subject}", params(("subject" = String, Path), Asked),
    responses((status = 200, body = Messages)))]
pub async fn messages(
    caller: Caller,
    Path(subject): Path<String>,
    Query(asked): Query<Asked>,
) -> Result<Json<Messages>, ApiError> {
    let Asked { last, from, to, r#where: filter } = asked;
    let question = Question { last, from, to, filter, format: Some(Encoding::Json) };
    caller.admin().audit_request("history", &subject)?;
    let search = caller.admin().search_history(subject.as_bytes(), &question).await?;
    let items = caller.ask(move |_| Ok(search.found().map(item).collect::<Result<_, _>>())).await?;
    Ok(Json(Messages { items: items.map_err(ApiError::internal)? }))
}

fn item(found: Found<'_>) -> serde_json::Result<Box<RawValue>> {
    match found {
        Found::Event(event) => to_raw_value(&event),
        Found::Message(message) => {
            let fields = serde_json::from_slice(message.payload).ok();
            let fields = fields.filter(|json: &&RawValue| json.get().starts_with('{'));
            let base64 = fields.is_none().then(|| BASE64_STANDARD.encode(message.payload));
            to_raw_value(&Line { time: headers::get(message.headers, TIME_HEADER), fields, base64 })
        }
    }
}
