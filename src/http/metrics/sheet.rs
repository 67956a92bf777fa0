//! The metrics of one scrape, and their text.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use prometheus_client::{
    encoding::{EncodeMetric, MetricEncoder, NoLabelSet, text::encode},
    metrics::MetricType,
    registry::Registry,
};

use crate::actor::Latencies;

const PREFIX: &str = "greenroom";

/// Of one gauge or counter. An application that names a pool after each customer must not flood
/// the server that scrapes it.
const SERIES_MAX: usize = 256;

pub(super) type Labels = Vec<(&'static str, String)>;

pub(super) enum Format {
    Prometheus,
    OpenMetrics,
}

pub(super) struct Sheet {
    registry: Registry,
    counters: BTreeSet<String>,
    omitted: usize,
}

/// A figure that Prometheus, which has only floats, can take.
pub(super) trait Figure {
    fn value(self) -> f64;
}

impl Figure for f64 {
    fn value(self) -> f64 {
        self
    }
}

impl Figure for u64 {
    fn value(self) -> f64 {
        self as f64
    }
}

impl Figure for usize {
    fn value(self) -> f64 {
        self as f64
    }
}

impl Figure for bool {
    fn value(self) -> f64 {
        self.into()
    }
}

/// In seconds.
impl Figure for std::time::Duration {
    fn value(self) -> f64 {
        self.as_secs_f64()
    }
}

impl Sheet {
    pub(super) fn new() -> Self {
        Self { registry: Registry::with_prefix(PREFIX), counters: BTreeSet::new(), omitted: 0 }
    }

    pub(super) fn gauge(&mut self, name: &str, help: &str, value: impl Figure) {
        self.table([(Labels::new(), value.value())]).gauge(name, help, |value| *value);
    }

    pub(super) fn counter(&mut self, name: &str, help: &str, value: u64) {
        self.table([(Labels::new(), value)]).counter(name, help, |value| *value);
    }

    /// Things that each get a series, with their names in the label `by`.
    pub(super) fn by<T>(
        &mut self,
        by: &'static str,
        rows: impl IntoIterator<Item = (impl ToString, T)>,
    ) -> Table<'_, T> {
        self.table(rows.into_iter().map(|(name, row)| (vec![(by, name.to_string())], row)))
    }

    pub(super) fn table<T>(&mut self, rows: impl IntoIterator<Item = (Labels, T)>) -> Table<'_, T> {
        let rows = rows.into_iter().map(|(labels, row)| (escaped(labels), row));
        Table { sheet: self, rows: rows.collect() }
    }

    pub(super) fn histogram(&mut self, name: &str, help: &str, all: Vec<(Labels, Latencies)>) {
        let all = all.into_iter().map(|(labels, it)| {
            let sum = it.sum().as_secs_f64();
            let count = it.count();
            (escaped(labels), Value::Histogram { sum, count, buckets: it.by_doubling() })
        });
        self.registry.register(name, help, Series(MetricType::Histogram, all.collect()));
    }

    pub(super) fn into_text(mut self, format: Format) -> String {
        self.gauge("omitted_series", "Series left out, of metrics with too many", self.omitted);
        let mut text = String::new();
        encode(&mut text, &self.registry).expect("writing to a string cannot fail");
        match format {
            Format::OpenMetrics => text,
            Format::Prometheus => text.lines().map(|line| self.in_older_format(line)).collect(),
        }
    }

    /// The older format describes a counter under the name of its samples.
    fn in_older_format(&self, line: &str) -> String {
        match line.splitn(4, ' ').collect::<Vec<_>>()[..] {
            ["#", word, name, rest] if self.counters.contains(name) => {
                format!("# {word} {name}_total {rest}\n")
            }
            ["#", "EOF"] => String::new(),
            _ => format!("{line}\n"),
        }
    }
}

/// Rows with their labels. Each metric is a column.
pub(super) struct Table<'a, T> {
    sheet: &'a mut Sheet,
    rows: Vec<(Labels, T)>,
}

impl<T> Table<'_, T> {
    pub(super) fn gauge<F: Figure>(&mut self, name: &str, help: &str, of: impl Fn(&T) -> F) {
        self.column(name, help, MetricType::Gauge, |row| Value::Gauge(of(row).value()));
    }

    pub(super) fn counter<F: Figure>(&mut self, name: &str, help: &str, of: impl Fn(&T) -> F) {
        self.sheet.counters.insert(format!("{PREFIX}_{name}"));
        self.column(name, help, MetricType::Counter, |row| Value::Counter(of(row).value()));
    }

    /// Rows with the same labels add up, since a scrape must not have a series twice.
    fn column(&mut self, name: &str, help: &str, kind: MetricType, of: impl Fn(&T) -> Value) {
        let mut series = BTreeMap::new();
        for (labels, row) in &self.rows {
            match (series.get_mut(labels), of(row)) {
                (Some(Value::Gauge(sum)), Value::Gauge(more))
                | (Some(Value::Counter(sum)), Value::Counter(more)) => *sum += more,
                (_, value) => drop(series.insert(labels.clone(), value)),
            }
        }
        self.sheet.omitted += series.len().saturating_sub(SERIES_MAX);
        let series = series.into_iter().take(SERIES_MAX).collect();
        self.sheet.registry.register(name, help, Series(kind, series));
    }
}

/// prometheus-client writes label values as they are.
fn escaped(labels: Labels) -> Labels {
    let escape = |it: &str| it.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
    labels.into_iter().map(|(name, value)| (name, escape(&value))).collect()
}

#[derive(Debug)]
struct Series(MetricType, Vec<(Labels, Value)>);

#[derive(Debug)]
enum Value {
    Gauge(f64),
    Counter(f64),
    Histogram { sum: f64, count: u64, buckets: Vec<(f64, u64)> },
}

impl EncodeMetric for Series {
    fn encode(&self, mut encoder: MetricEncoder<'_>) -> fmt::Result {
        self.1.iter().try_for_each(|(labels, value)| match labels.is_empty() {
            true => value.encode(&mut encoder),
            false => value.encode(&mut encoder.encode_family(labels)?),
        })
    }

    fn metric_type(&self) -> MetricType {
        self.0
    }
}

impl Value {
    fn encode(&self, to: &mut MetricEncoder<'_>) -> fmt::Result {
        match self {
            Self::Gauge(it) if it.fract() == 0.0 => to.encode_gauge(&(*it as i64)),
            Self::Gauge(it) => to.encode_gauge(it),
            Self::Counter(it) if it.fract() == 0.0 => {
                to.encode_counter::<NoLabelSet, _, u64>(&(*it as u64), None)
            }
            Self::Counter(it) => to.encode_counter::<NoLabelSet, _, u64>(it, None),
            Self::Histogram { sum, count, buckets } => {
                to.encode_histogram::<NoLabelSet>(*sum, *count, buckets, None)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::actor::LatencyCounts;

    fn text(format: Format, fill: impl FnOnce(&mut Sheet)) -> String {
        let mut sheet = Sheet::new();
        fill(&mut sheet);
        sheet.into_text(format)
    }

    #[test]
    fn a_name_stays_inside_its_label_and_names_that_clash_add_up() {
        let rows = [("a\"} 9\n\\", 2_usize), ("b", 3), ("b", 4)];
        let text = text(Format::Prometheus, |it| it.by("pool", rows).gauge("n", "N", |n| *n));
        let expected = r#"greenroom_n{pool="a\"} 9\n\\"} 2
greenroom_n{pool="b"} 7"#;
        assert!(text.contains(expected), "{text}");
    }

    #[test]
    fn each_format_describes_a_counter_by_its_own_rule() {
        let [older, open] = [Format::Prometheus, Format::OpenMetrics]
            .map(|format| text(format, |it| it.counter("n", "Many things", 5)));
        let head = "# HELP greenroom_n_total Many things.\n# TYPE greenroom_n_total counter\n";
        assert!(older.starts_with(&format!("{head}greenroom_n_total 5\n")), "{older}");
        assert!(open.contains("# TYPE greenroom_n counter\ngreenroom_n_total 5\n"), "{open}");
        assert!(open.ends_with("# EOF\n") && !older.contains("EOF"));
    }

    #[test]
    fn a_histogram_puts_each_time_under_the_first_bound_that_holds_it() {
        let counts = LatencyCounts::new();
        for micros in [0, 399, 401, 999_999_200] {
            counts.record(Duration::from_micros(micros), 1);
        }
        let all = vec![(Labels::new(), counts.read())];
        let text = text(Format::Prometheus, |it| it.histogram("t", "T", all));
        for (bound, count) in [("0.0002", 1), ("0.0004", 2), ("0.0008", 3), ("52.4288", 3)] {
            assert!(text.contains(&format!("_bucket{{le=\"{bound}\"}} {count}\n")), "{text}");
        }
        for line in ["_bucket{le=\"+Inf\"} 4\n", "_count 4\n", "_sum 1000.0\n"] {
            assert!(text.contains(line), "{text}");
        }
    }
}
