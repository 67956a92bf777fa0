//! `If-Match` and `If-None-Match`, as RFC 9110 has them, with a value's version as its tag.

use axum::{
    extract::FromRequestParts,
    http::{
        HeaderMap, HeaderName,
        header::{IF_MATCH, IF_NONE_MATCH},
        request::Parts,
    },
};

use super::problem::Problem;

/// The tags of each header, if it is given. A tag is `*`, or has its quotes.
pub(super) struct Conditions {
    pub(super) if_match: Vec<String>,
    if_none_match: Vec<String>,
}

impl Conditions {
    pub(super) fn are_absent(&self) -> bool {
        self.if_match.is_empty() && self.if_none_match.is_empty()
    }

    /// `tag` is the present value's, if there is one.
    pub(super) fn match_holds(&self, tag: Option<&str>) -> bool {
        self.if_match.is_empty() || is_listed(tag, &self.if_match)
    }

    pub(super) fn none_match_holds(&self, tag: Option<&str>) -> bool {
        !is_listed(tag, &self.if_none_match)
    }
}

fn is_listed(tag: Option<&str>, tags: &[String]) -> bool {
    tag.is_some_and(|tag| tags.iter().any(|listed| listed == "*" || listed == tag))
}

fn read_tags(headers: &HeaderMap, name: HeaderName) -> Result<Vec<String>, Problem> {
    let mut tags = Vec::new();
    for line in headers.get_all(&name) {
        for tag in String::from_utf8_lossy(line.as_bytes()).split(',').map(str::trim) {
            let strong = tag.strip_prefix("W/").unwrap_or(tag);
            let is_quoted = strong.strip_prefix('"').is_some_and(|rest| rest.ends_with('"'));
            if tag != "*" && !is_quoted {
                let detail = format!("{name} takes * or an ETag with its quotes, not `{tag}`");
                return Err(Problem::bad_request("bad_condition", detail));
            }
            // A weak tag can satisfy only `If-None-Match`.
            tags.push(if name == IF_MATCH { tag } else { strong }.to_owned());
        }
    }
    Ok(tags)
}

impl<S: Send + Sync> FromRequestParts<S> for Conditions {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        Ok(Self {
            if_match: read_tags(&parts.headers, IF_MATCH)?,
            if_none_match: read_tags(&parts.headers, IF_NONE_MATCH)?,
        })
    }
}
