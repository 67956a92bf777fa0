//! The page and its files, which are part of the program.

use axum::{
    Router,
    http::header::{
        CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY,
        X_CONTENT_TYPE_OPTIONS,
    },
    response::{IntoResponse, Response},
    routing::get,
};

use crate::node::Node;

const PAGE: &str = include_str!("assets/index.html");

macro_rules! embed {
    ($($name:literal,)*) => { &[$(($name, include_str!(concat!("assets/", $name)))),*] };
}

const FILES: &[(&str, &str)] = embed![
    "api.js",
    "charts.css",
    "charts.js",
    "dom.js",
    "format.js",
    "icon.svg",
    "live.js",
    "main.js",
    "shell.css",
    "shell.js",
    "sign-in.js",
    "views.css",
    "widgets.js",
    "views/architect.js",
    "views/capacity.js",
    "views/history.js",
    "views/load.js",
    "views/overview.js",
    "views/ring.js",
    "views/supervision.js",
    "views/workflows.js",
];

/// The page reaches only its own node, cannot be framed, and no text can become markup or code in
/// it. The hash is that of the one line of script in `index.html`.
const POLICY: &str = "default-src 'none'; \
    script-src 'self' 'sha256-oI3y31Jdo4959hWQc9vok222srOepW57z/GTPWFVZBU='; \
    style-src 'self'; img-src 'self' data:; connect-src 'self'; base-uri 'none'; \
    form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; \
    trusted-types 'none'";

/// The page's static files, which need no token.
pub(in crate::http) fn files() -> Router<Node> {
    let page = Router::new().route("/", get(async || file("index.html", PAGE)));
    FILES.iter().fold(page, |router, &(name, text)| {
        router.route(&format!("/dashboard/{name}"), get(move || async move { file(name, text) }))
    })
}

fn file(name: &str, text: &'static str) -> Response {
    let kind = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    let headers = [
        (CONTENT_TYPE, kind),
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "same-origin"),
        // After an upgrade, a browser must not mix the files of two releases.
        (CACHE_CONTROL, "no-cache"),
    ];
    (headers, text).into_response()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_module_that_is_imported_is_served() {
        let mut imports = 0;
        for (name, text) in FILES {
            let folder = name.rsplit_once('/').map_or(String::new(), |it| format!("{}/", it.0));
            for (_, rest) in text.lines().filter_map(|line| line.split_once(" from \".")) {
                let path = rest.trim_end_matches("\";");
                let path = match path.strip_prefix("./") {
                    Some(above) => above.to_owned(),
                    None => format!("{folder}{}", &path[1..]),
                };
                assert!(FILES.iter().any(|it| it.0 == path), "{name} imports {path}");
                imports += 1;
            }
        }
        assert!(imports > FILES.len());
    }

    #[test]
    fn no_file_parses_text_as_markup_or_names_another_origin() {
        for (name, text) in FILES {
            let text = text.replace("http://www.w3.org/2000/svg", "");
            for word in ["HTML", "document.write", "eval(", "://", "@import"] {
                assert!(!text.contains(word), "{name}: {word}");
            }
        }
    }
}
