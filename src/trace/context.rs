//! The values of the `traceparent` and `tracestate` headers.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

/// What the standard asks every party to pass on.
const STATE_BYTES_MAX: usize = 512;

const SAMPLED: u8 = 1;

/// A trace, and one span in it. It is read from and printed as a `traceparent` header.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TraceContext {
    // As bytes, so that the size of a frame does not depend on chance.
    trace: [u8; 16],
    span: [u8; 8],
    flags: u8,
    state: Option<Box<str>>,
}

/// Text that is no `traceparent`.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("this is no W3C traceparent: {0}")]
pub struct InvalidTraceContext(&'static str);

impl TraceContext {
    /// Begins a new trace, which is sampled.
    pub fn root() -> Self {
        let trace = fastrand::u128(1..).to_be_bytes();
        let span = fastrand::u64(1..).to_be_bytes();
        Self { trace, span, flags: SAMPLED, state: None }
    }

    /// The same in all spans of the trace.
    pub fn trace_id(&self) -> u128 {
        u128::from_be_bytes(self.trace)
    }

    /// The parent of the spans of messages that are sent in this context.
    pub fn span_id(&self) -> u64 {
        u64::from_be_bytes(self.span)
    }

    /// Whether the trace's first caller may have recorded it.
    pub fn is_sampled(&self) -> bool {
        self.flags & SAMPLED != 0
    }

    /// The `tracestate` header.
    pub fn state(&self) -> Option<&str> {
        self.state.as_deref()
    }

    /// Adds a `tracestate` header, to be passed on unread. Members past 512 bytes are left out,
    /// and so is all of one that is not printable ASCII.
    #[must_use]
    pub fn with_state(mut self, state: &str) -> Self {
        let is_plain = state.bytes().all(|byte| byte == b'\t' || (b' '..=b'~').contains(&byte));
        let end = match state.len() {
            _ if !is_plain => 0,
            length @ ..=STATE_BYTES_MAX => length,
            _ => state[..=STATE_BYTES_MAX].rfind(',').unwrap_or(0),
        };
        self.state = Some(state[..end].trim()).filter(|it| !it.is_empty()).map(Box::from);
        self
    }

    pub(crate) fn child(&self, random: u64) -> Self {
        Self { span: random.max(1).to_be_bytes(), ..self.clone() }
    }
}

impl FromStr for TraceContext {
    type Err = InvalidTraceContext;

    fn from_str(text: &str) -> Result<Self, InvalidTraceContext> {
        let mut fields = text.trim_ascii().split('-');
        let mut hex = |digits, fault| {
            let is_hex = |it: &&str| it.bytes().all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f'));
            let field = fields.next().filter(|it| it.len() == digits).filter(is_hex);
            field.and_then(|it| u128::from_str_radix(it, 16).ok()).ok_or(InvalidTraceContext(fault))
        };
        let version = hex(2, "its version is not 2 lower-case hex digits")?;
        let trace = hex(32, "its trace id is not 32 lower-case hex digits")?;
        let span = hex(16, "its parent id is not 16 lower-case hex digits")? as u64;
        let flags = hex(2, "its flags are not 2 lower-case hex digits")? as u8 & SAMPLED;
        match version {
            0xff => Err(InvalidTraceContext("version ff is forbidden")),
            // Later versions may have more.
            0 if fields.next().is_some() => Err(InvalidTraceContext("it has over four fields")),
            _ if trace == 0 || span == 0 => Err(InvalidTraceContext("an id is all zeros")),
            _ => Ok(Self {
                trace: trace.to_be_bytes(),
                span: span.to_be_bytes(),
                flags,
                state: None,
            }),
        }
    }
}

impl fmt::Display for TraceContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "00-{:032x}-{:016x}-{:02x}", self.trace_id(), self.span_id(), self.flags)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEADER: &str = "00-000000000000000000000000000000ab-00000000000000cd-01";

    #[test]
    fn a_header_is_printed_as_it_was_read_and_a_later_version_is_understood() {
        let context: TraceContext = HEADER.parse().unwrap();
        assert_eq!((context.trace_id(), context.span_id()), (0xab, 0xcd));
        assert!(context.is_sampled() && context.to_string() == HEADER);
        assert_eq!(format!("07{}-more", &HEADER[2..]).parse(), Ok(context));
    }

    #[test]
    fn a_malformed_header_is_refused_with_its_fault() {
        let faults = [
            ("", "version"),
            (&*HEADER.replace("ab", "AB"), "trace id"),
            (&*HEADER.replace("-0000000000000000000", "-+000000000000000000"), "trace id"),
            (&*HEADER.replace("cd", "é"), "parent id"),
            (&*HEADER.replace("cd", "00"), "zeros"),
            (&*format!("ff{}", &HEADER[2..]), "forbidden"),
            (&*format!("{HEADER}-00"), "four fields"),
        ];
        for (header, fault) in faults {
            let error = header.parse::<TraceContext>().unwrap_err().to_string();
            assert!(error.contains(fault), "{header}: {error}");
        }
    }

    #[test]
    fn a_long_state_loses_whole_members_and_one_with_a_line_break_is_dropped() {
        let with = |state: &str| TraceContext::root().with_state(state).state;
        assert_eq!(with(&format!("a=1,b={}", "x".repeat(600))).as_deref(), Some("a=1"));
        assert_eq!(with("a=1\r\nb: 2"), None);
    }
}
