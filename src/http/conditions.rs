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

pub(super) struct Conditions {
    pub(super) if_match: Option<Tags>,
    pub(super) if_none_match: Option<Tags>,
}

/// Each is `*`, or a tag with its quotes.
pub(super) struct Tags(Vec<String>);

impl Conditions {
    pub(super) fn are_absent(&self) -> bool {
        self.if_match.is_none() && self.if_none_match.is_none()
    }

    /// `tag` is the present value's, if there is one.
    pub(super) fn match_holds(&self, tag: Option<&str>) -> bool {
        self.if_match.as_ref().is_none_or(|tags| tag.is_some_and(|tag| tags.contain(tag)))
    }

    pub(super) fn none_match_holds(&self, tag: Option<&str>) -> bool {
        self.if_none_match.as_ref().zip(tag).is_none_or(|(tags, tag)| !tags.contain(tag))
    }
}

impl Tags {
    fn read(headers: &HeaderMap, name: HeaderName) -> Result<Option<Self>, Problem> {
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
        Ok((!tags.is_empty()).then_some(Self(tags)))
    }

    fn contain(&self, tag: &str) -> bool {
        self.0.iter().any(|listed| listed == "*" || listed == tag)
    }
}

impl<S: Send + Sync> FromRequestParts<S> for Conditions {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        Ok(Self {
            if_match: Tags::read(&parts.headers, IF_MATCH)?,
            if_none_match: Tags::read(&parts.headers, IF_NONE_MATCH)?,
        })
    }
}
