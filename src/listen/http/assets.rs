//! The console's files, compiled into the binary.

use std::sync::Arc;

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;

use super::Site;

macro_rules! files {
    ($($name:literal)*) => {
        [$((concat!("/console/", $name), include_str!(concat!("console/", $name)))),*]
    };
}

pub fn routes() -> Router<Arc<Site>> {
    let page = [("/", include_str!("console/index.html"))];
    let scripts = files! {
        "api.js" "book.js" "chart.js" "clients.js" "digits.js" "dom.js" "events.js" "feed.js"
        "filters.js" "format.js" "image.js" "lists.js" "login.js" "main.js" "market.js"
        "overview.js" "pages.js" "past.js" "place.js" "pools.js" "sign-in.js" "subject.js"
        "table.js" "vendor/uplot.min.js"
    };
    let kinds: [(&str, &[(&str, &str)]); 5] = [
        ("text/html; charset=utf-8", &page),
        ("text/javascript; charset=utf-8", &scripts),
        ("text/css; charset=utf-8", &files!("style.css" "vendor/uplot.min.css")),
        ("text/plain; charset=utf-8", &files!("vendor/uplot.LICENSE")),
        ("image/svg+xml", &files!("icon.svg")),
    ];
    let mut router = Router::new();
    for (kind, files) in kinds {
        for &(path, text) in files {
            router = router.route(path, get(([(CONTENT_TYPE, kind)], text)));
        }
    }
    router
}
