//! Log lines, on standard error. Whatever an event holds, it is one line without control characters.

use std::{
    backtrace::{Backtrace, BacktraceStatus},
    fmt::{self, Write},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::SystemTime,
};

use jiff::Timestamp;
use serde_json::{Map, Value};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::{
    Layer, Registry,
    filter::Targets,
    fmt::{
        FmtContext, FormatEvent, FormatFields, FormattedFields, MakeWriter,
        format::{self, DefaultFields, JsonFields, Writer},
    },
    layer::SubscriberExt,
    registry::LookupSpan,
};

use super::stderr;
use crate::config::{LogConfig, LogFormat};

/// Whether whoever reads standard error expects JSON.
static IS_JSON: AtomicBool = AtomicBool::new(false);

/// Lines for people. `RUST_LOG` replaces the `default` filter, unless it is empty or cannot be read.
pub(super) fn install(default: &str) {
    configure(&LogConfig { format: LogFormat::Text, filter: default.into() });
}

/// Installs the log that `config` describes, which must have been checked. An application's own
/// subscriber stays.
pub(super) fn configure(config: &LogConfig) {
    let wanted = std::env::var("RUST_LOG").ok().filter(|it| !it.trim().is_empty());
    let wanted = wanted.as_deref().map(targets).transpose();
    let own = || targets(&config.filter).expect("the configuration has been checked");
    let filter = wanted.clone().ok().flatten().unwrap_or_else(own);
    let subscriber = Registry::default().with(layer(config.format, || stderr::Writer)).with(filter);
    if tracing::subscriber::set_global_default(subscriber).is_ok() {
        IS_JSON.store(config.format == LogFormat::Json, Relaxed);
        log_panics();
    }
    if let Err(why) = wanted {
        let text = format!("ignoring RUST_LOG: {why}; write it like \"info,greenroom=debug\"");
        note(Level::WARN, "", &text);
    }
}

/// Writes past the filter: as `prefix` and `text`, or as an object if the log is in JSON.
pub(super) fn note(level: Level, prefix: &str, text: &str) {
    stderr::note(&note_line(level, prefix, text));
}

/// The line that stands for `count` dropped ones.
pub(super) fn gap_line(count: u64) -> String {
    let text = format!("{count} lines of the log were dropped: standard error did not take them");
    note_line(Level::WARN, "warning: ", &text) + "\n"
}

fn note_line(level: Level, prefix: &str, text: &str) -> String {
    if IS_JSON.load(Relaxed) {
        json_line(level, module_path!(), Map::from_iter([("message".to_owned(), text.into())]))
    } else {
        format!("{prefix}{text}")
    }
}

fn targets(filter: &str) -> Result<Targets, String> {
    let parts = LogConfig::directives(filter).collect::<Vec<_>>();
    parts.join(",").parse::<Targets>().map_err(|error| error.to_string())
}

fn layer<W>(format: LogFormat, to: W) -> Box<dyn Layer<Registry> + Send + Sync>
where
    W: for<'a> MakeWriter<'a> + Send + Sync + 'static,
{
    // The layer's report of a failed write would panic when standard error is closed. Colour is
    // turned off by name, since any other crate can turn on the feature that makes it the default.
    let layer = tracing_subscriber::fmt::layer::<Registry>();
    let layer = layer.with_writer(to).log_internal_errors(false).with_ansi(false);
    match format {
        LogFormat::Text => layer.event_format(TextFormat).boxed(),
        LogFormat::Json => layer.fmt_fields(JsonFields::new()).event_format(JsonFormat).boxed(),
    }
}

/// The standard hook writes several lines, with the message as it is, and waits for their reader.
fn log_panics() {
    std::panic::set_hook(Box::new(|panic| {
        let thread = std::thread::current();
        let trace = Backtrace::capture();
        let trace = (trace.status() == BacktraceStatus::Captured).then(|| trace.to_string());
        let place = panic.location().map_or("an unknown place".into(), ToString::to_string);
        let cause = panic.payload_as_str();
        if tracing::enabled!(Level::ERROR) {
            tracing::error!(
                thread = thread.name(),
                cause,
                backtrace = trace,
                "a thread panicked at {place}"
            );
        } else {
            let cause = cause.unwrap_or_default();
            let trace = trace.unwrap_or_default();
            let text = format!("a thread panicked at {place}: {cause:?}\n{trace}");
            note(Level::ERROR, "error: ", text.trim_end());
        }
        if cfg!(panic = "abort") {
            stderr::flush();
        }
    }));
}

/// What could end a line, command a terminal, or reorder what it shows.
fn needs_escape(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// tracing's usual line, with escapes.
struct TextFormat;

impl<S: Subscriber + for<'a> LookupSpan<'a>> FormatEvent<S, DefaultFields> for TextFormat {
    fn format_event(
        &self,
        context: &FmtContext<'_, S, DefaultFields>,
        mut to: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let mut line = String::new();
        format::format().format_event(context, Writer::new(&mut line), event)?;
        for c in line.strip_suffix('\n').unwrap_or(&line).chars() {
            if needs_escape(c) { write!(to, "{}", c.escape_default())? } else { to.write_char(c)? }
        }
        writeln!(to)
    }
}

/// One flat object, so that a search by `trace_id` need not know which span has it.
struct JsonFormat;

impl<S: Subscriber + for<'a> LookupSpan<'a>> FormatEvent<S, JsonFields> for JsonFormat {
    fn format_event(
        &self,
        context: &FmtContext<'_, S, JsonFields>,
        mut to: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let parse = |json: &str| serde_json::from_str::<Map<_, _>>(json).unwrap_or_default();
        let mut fields = Map::new();
        let mut spans = Vec::new();
        let mut own = String::new();
        for span in context.event_scope().into_iter().flat_map(|scope| scope.from_root()) {
            spans.push(span.name());
            if let Some(stored) = span.extensions().get::<FormattedFields<JsonFields>>() {
                fields.extend(parse(stored));
            }
        }
        // A span's field of this name is not the event's text.
        if let Some(value) = fields.remove("message") {
            fields.insert("field_message".into(), value);
        }
        context.format_fields(Writer::new(&mut own), event)?;
        fields.extend(parse(&own));
        for reserved in ["time", "level", "target", "spans"] {
            if let Some(value) = fields.remove(reserved) {
                fields.insert(format!("field_{reserved}"), value);
            }
        }
        if !spans.is_empty() {
            fields.insert("spans".into(), spans.into());
        }
        let about = event.metadata();
        writeln!(to, "{}", json_line(*about.level(), about.target(), fields))
    }
}

fn json_line(level: Level, target: &str, mut fields: Map<String, Value>) -> String {
    let time = Timestamp::try_from(SystemTime::now()).unwrap_or_default();
    let target = Value::from(target);
    let message = fields.remove("message").unwrap_or("".into());
    let mut json =
        format!(r#"{{"time":"{time:.6}","level":"{level}","target":{target},"message":{message}"#);
    for (name, value) in fields {
        let _ = write!(json, ",{}:{value}", Value::from(name));
    }
    // JSON lets most of these stand. They occur only in strings, where an escape means the same.
    let mut line = String::with_capacity(json.len() + 1);
    for c in json.chars().chain(['}']) {
        if needs_escape(c) { _ = write!(line, "\\u{:04x}", u32::from(c)) } else { line.push(c) }
    }
    line
}

#[cfg(test)]
mod tests {
    use std::{
        io::{self, Seek},
        sync::Arc,
    };

    use serde_json::json;

    use super::*;

    const HOSTILE: &str = "a\n2030-01-01 ERROR forged\r\u{1b}[2J\u{9b}\u{2028}\u{202e}\"\\東京";

    /// The one line of an event inside two spans.
    fn logged(format: LogFormat) -> String {
        let mut file = Arc::new(tempfile::tempfile().unwrap());
        let subscriber = Registry::default().with(layer(format, file.clone()));
        tracing::subscriber::with_default(subscriber, || {
            let trace_id = tracing::field::Empty;
            let outer = tracing::info_span!("request", trace_id, key = %HOSTILE, n = 1).entered();
            outer.record("trace_id", "4bf9");
            let _inner = tracing::info_span!("handle", n = 2, message = "add").entered();
            tracing::warn!(who = %HOSTILE, level = 7, is_new = true, "got {HOSTILE}");
        });
        file.rewind().unwrap();
        let text = io::read_to_string(file).unwrap();
        let line = text.strip_suffix('\n').unwrap();
        assert!(!line.contains(needs_escape), "{line:?}");
        line.into()
    }

    #[test]
    fn a_json_line_has_the_fields_of_its_spans_and_users_text_unchanged() {
        let mut line: Map<_, _> = serde_json::from_str(&logged(LogFormat::Json)).unwrap();
        line.remove("time").unwrap().as_str().unwrap().parse::<Timestamp>().unwrap();
        let expected = json!({
            "level": "WARN", "target": module_path!(), "message": format!("got {HOSTILE}"),
            "who": HOSTILE, "is_new": true, "field_level": 7, "spans": ["request", "handle"],
            "trace_id": "4bf9", "key": HOSTILE, "n": 2, "field_message": "add",
        });
        assert_eq!(Value::from(line), expected);
    }

    #[test]
    fn users_text_cannot_forge_a_text_line() {
        let line = logged(LogFormat::Text);
        assert_eq!(line.matches(r"a\n2030-01-01 ERROR forged\r").count(), 3, "{line}");
        assert!(line.contains(r#"trace_id="4bf9""#) && line.contains("東京"), "{line}");
    }

    #[test]
    fn a_filter_may_have_spaces_and_a_final_comma() {
        let filter = targets(" warn, greenroom::shard = DEBUG,").unwrap();
        assert!(filter.would_enable("greenroom::shard::driver", &Level::DEBUG));
        assert!(filter.would_enable("shop", &Level::WARN));
        assert!(!filter.would_enable("shop", &Level::INFO));
    }
}
