//! Who may ask: whoever has the token or, if there is none, anything but a foreign web page.
//!
//! A browser never adds a bearer token by itself, so with one a page can do nothing. Without one, a
//! page could post to the node from its own origin, or point its own name at the node's address and
//! so become the node's origin. `Origin` and `Sec-Fetch-Site` give away the first, `Host` the second.

use std::{net::IpAddr, sync::Arc};

use axum::{
    extract::{Request, State},
    http::{
        HeaderMap, HeaderValue, StatusCode,
        header::{AUTHORIZATION, HOST, ORIGIN, WWW_AUTHENTICATE},
        uri::Authority,
    },
    middleware::Next,
    response::{IntoResponse, Response},
};
use ring::digest::{Digest, SHA256, digest};
use subtle::ConstantTimeEq;

use super::{body, problem::Problem};
use crate::config::HttpConfig;

const CHALLENGE: &str = r#"Bearer realm="greenroom""#;
const REJECTION: &str = r#"Bearer realm="greenroom", error="invalid_token""#;

pub(super) enum Access {
    /// Digests are compared, so that the time does not even tell the token's length.
    Token(Digest),
    Local(AllowedHosts),
    /// The token's file was there when the node started, and cannot be read now.
    Nobody,
}

pub(super) struct AllowedHosts {
    /// As [`normalized`] writes them.
    listed: Vec<String>,
    listen: IpAddr,
    takes_any: bool,
}

/// Refuses before any of the body is read.
pub(super) async fn guard(
    State(access): State<Arc<Access>>,
    request: Request,
    next: Next,
) -> Response {
    match access.refusal(&request) {
        None => next.run(request).await,
        Some(refusal) => {
            body::ignore(request);
            refusal
        }
    }
}

impl Access {
    pub(super) fn new(config: &HttpConfig) -> Self {
        match config.read_token() {
            Ok(Some(token)) => Self::Token(digest(&SHA256, token.expose().as_bytes())),
            Ok(None) => Self::Local(AllowedHosts::new(config)),
            Err(cause) => {
                tracing::error!(%cause, "the HTTP API refuses everyone: its token cannot be read");
                Self::Nobody
            }
        }
    }

    fn refusal(&self, request: &Request) -> Option<Response> {
        let unauthorized = |code: &'static str, detail: &str, challenge: &'static str| {
            let problem = Problem::new(StatusCode::UNAUTHORIZED, code, detail);
            Some(([(WWW_AUTHENTICATE, challenge)], problem).into_response())
        };
        match self {
            Self::Token(expected) => {
                match bearer(request.headers()).map(|it| digest(&SHA256, it)) {
                    Some(given) if bool::from(given.as_ref().ct_eq(expected.as_ref())) => None,
                    Some(_) => {
                        unauthorized("wrong_token", "this is not the node's token", REJECTION)
                    }
                    None => {
                        let detail = "send the node's http.token as `Authorization: Bearer TOKEN`";
                        unauthorized("no_token", detail, CHALLENGE)
                    }
                }
            }
            Self::Local(hosts) => hosts.check(request).err().map(Problem::into_response),
            Self::Nobody => {
                let detail = "the node cannot read its token; see its log";
                Some(Problem::unavailable("token_unreadable", detail).into_response())
            }
        }
    }
}

fn bearer(headers: &HeaderMap) -> Option<&[u8]> {
    let mut values = headers.get_all(AUTHORIZATION).iter();
    let value = values.next().filter(|_| values.next().is_none())?;
    let (scheme, token) = value.as_bytes().split_at_checked("Bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"Bearer ").then(|| token.trim_ascii())
}

impl AllowedHosts {
    fn new(config: &HttpConfig) -> Self {
        let listed: Vec<_> = config.allowed_hosts.iter().map(|host| normalized(host)).collect();
        // A node that was opened to a network on purpose is called by names that it cannot know.
        let is_open = config.allow_insecure && !config.listen.ip().is_loopback();
        let takes_any = listed.iter().any(|host| host == "*") || (is_open && listed.is_empty());
        Self { listed, listen: config.listen.ip(), takes_any }
    }

    fn check(&self, request: &Request) -> Result<(), Problem> {
        let text = |value: &HeaderValue| String::from_utf8_lossy(value.as_bytes()).into_owned();
        let all = |name: &str| request.headers().get_all(name).iter().map(text).collect::<Vec<_>>();
        // HTTP/2 has the host in the URI. What names none at all is no browser.
        let mut hosts = all(HOST.as_str());
        hosts.extend(request.uri().authority().map(ToString::to_string));
        if let Some(host) = hosts.iter().find(|host| !self.answers_to(host)) {
            let detail = format!(
                "without a token this node does not answer to the name {host:?}; set http.token, \
                 or add the name to http.allowed_hosts"
            );
            return Err(Problem::new(StatusCode::FORBIDDEN, "foreign_host", detail));
        }

        // A proxy may have put the node's address in place of the name that the browser used.
        let is_own = |origin: &String| {
            origin.split_once("://").is_some_and(|(_, authority)| {
                hosts.iter().any(|host| host.eq_ignore_ascii_case(authority))
                    || host_of(authority).is_some_and(|name| self.listed.contains(&name))
            })
        };
        // An image or a script is fetched without `Origin`.
        let is_direct = |site: &String| site == "same-origin" || site == "none";
        if all(ORIGIN.as_str()).iter().all(is_own) && all("sec-fetch-site").iter().all(is_direct) {
            return Ok(());
        }
        let detail = "without a token this node takes no request from a page of another origin";
        Err(Problem::new(StatusCode::FORBIDDEN, "foreign_origin", detail))
    }

    fn answers_to(&self, authority: &str) -> bool {
        let is_own = |ip: IpAddr| ip.to_canonical().is_loopback() || ip == self.listen;
        self.takes_any
            || host_of(authority).is_some_and(|name| {
                name == "localhost" || name.parse().is_ok_and(is_own) || self.listed.contains(&name)
            })
    }
}

/// The host of a host and port.
fn host_of(authority: &str) -> Option<String> {
    let parsed = authority.parse::<Authority>().ok().filter(|_| !authority.contains('@'))?;
    Some(normalized(parsed.host()))
}

fn normalized(host: &str) -> String {
    host.trim_matches(['[', ']']).trim_end_matches('.').to_ascii_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn status(config: &HttpConfig, headers: &[(&str, &str)]) -> u16 {
        let request = headers.iter().fold(Request::builder(), |it, (k, v)| it.header(*k, *v));
        let request = request.body(axum::body::Body::empty()).unwrap();
        Access::new(config).refusal(&request).map_or(200, |it| it.status().as_u16())
    }

    #[test]
    fn a_node_that_was_opened_on_purpose_takes_any_name_but_no_foreign_page() {
        let listen = ([0, 0, 0, 0], 8101).into();
        let mut config = HttpConfig { listen, allow_insecure: true, ..HttpConfig::default() };
        let host = ("host", "b.example:8101");
        let origin = ("origin", "http://other.example");
        assert_eq!([status(&config, &[host]), status(&config, &[host, origin])], [200, 403]);
        config.allowed_hosts = vec!["a.example".into()];
        assert_eq!(status(&config, &[host]), 403);
        config.allowed_hosts = vec!["*".into()];
        assert_eq!([status(&config, &[host]), status(&config, &[host, origin])], [200, 403]);
    }

    #[test]
    fn a_token_that_cannot_be_read_lets_nobody_in() {
        let folder = tempfile::tempdir().unwrap();
        let token_file = Some(folder.path().join("gone"));
        assert_eq!(status(&HttpConfig { token_file, ..HttpConfig::default() }, &[]), 503);
    }
}
