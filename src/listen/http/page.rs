//! How every list of the API is paged.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::error::ApiError;
use crate::broker::report::{DEFAULT_PAGE, MAX_PAGE};

#[derive(Serialize, ToSchema)]
pub struct Page<T> {
    pub items: Vec<T>,
    /// Items on all pages.
    pub total: u64,
    /// The `after` of the next page, if there is one.
    pub next: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct Paging {
    /// The `next` of the page before.
    pub after: Option<String>,
    /// Items on a page: 100 by default, at most 10,000.
    pub limit: Option<usize>,
}

pub fn checked_limit(limit: Option<usize>) -> Result<usize, ApiError> {
    match limit.unwrap_or(DEFAULT_PAGE) {
        limit @ 1..=MAX_PAGE => Ok(limit),
        _ => Err(ApiError::bad_request(format!("limit must be from 1 to {MAX_PAGE}"))),
    }
}

impl Paging {
    pub fn cut<T>(&self, all: Vec<T>) -> Result<Page<T>, ApiError> {
        let limit = checked_limit(self.limit)?;
        let start = self.after.as_deref().map_or(Ok(0), str::parse::<usize>);
        let start = start.map_err(|_| ApiError::bad_request("after must be a page's next"))?;
        let (total, end) = (all.len(), start.saturating_add(limit));
        Ok(Page {
            items: all.into_iter().skip(start).take(limit).collect(),
            total: total as u64,
            next: (end < total).then(|| end.to_string()),
        })
    }
}
