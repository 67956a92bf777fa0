//! The metrics of one scrape, and their text.

use std::{collections::BTreeMap, fmt};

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

pub(super) struct MetricsPage {
    registry: Registry,
    /// The full names of the counters.
    counters: Vec<String>,
    omitted: usize,
}

/// A figure that Prometheus, which has only floats, can take.
pub(super) trait MetricValue: Copy {
    fn value(self) -> f64;
}

impl MetricValue for f64 {
    fn value(self) -> f64 {
        self
    }
}

impl MetricValue for u64 {
    fn value(self) -> f64 {
        self as f64
    }
}

impl MetricValue for usize {
    fn value(self) -> f64 {
        self as f64
    }
}

impl MetricValue for bool {
    fn value(self) -> f64 {
        self.into()
    }
}

/// In seconds.
impl MetricValue for std::time::Duration {
    fn value(self) -> f64 {
        self.as_secs_f64()
    }
}

impl MetricsPage {
    pub(super) fn new() -> Self {
        Self { registry: Registry::with_prefix(PREFIX), counters: Vec::new(), omitted: 0 }
    }

    pub(super) fn gauge(&mut self, name: &str, help: &str, value: impl MetricValue) {
        self.add(name, help, MetricType::Gauge, &[Labels::new()], &|_| value.value());
    }

    pub(super) fn counter(&mut self, name: &str, help: &str, value: u64) {
        self.add(name, help, MetricType::Counter, &[Labels::new()], &|_| value.value());
    }

    /// Things that each get a series, with their names in the label `by`.
    pub(super) fn by<T>(
        &mut self,
        by: &'static str,
        rows: impl IntoIterator<Item = (impl ToString, T)>,
    ) -> MetricsTable<'_, T> {
        self.table(rows.into_iter().map(|(name, row)| (vec![(by, name.to_string())], row)))
    }

    pub(super) fn table<T>(
        &mut self,
        rows: impl IntoIterator<Item = (Labels, T)>,
    ) -> MetricsTable<'_, T> {
        let (labels, rows) = rows.into_iter().unzip();
        MetricsTable { page: self, labels, rows }
    }

    /// Adds a gauge or counter whose series have `labels`, and a `value` by their index. Those with
    /// the same labels add up, since a scrape must not have a series twice.
    fn add(
        &mut self,
        name: &str,
        help: &str,
        kind: MetricType,
        labels: &[Labels],
        value: &dyn Fn(usize) -> f64,
    ) {
        let mut sums = BTreeMap::<Labels, f64>::new();
        for (index, labels) in labels.iter().enumerate() {
            *sums.entry(escaped(labels)).or_default() += value(index);
        }
        self.omitted += sums.len().saturating_sub(SERIES_MAX);
        let value: fn(f64) -> SeriesValue = match kind {
            MetricType::Counter => {
                self.counters.push(format!("{PREFIX}_{name}"));
                SeriesValue::Counter
            }
            _ => SeriesValue::Gauge,
        };
        let series = sums.into_iter().take(SERIES_MAX).map(|(labels, sum)| (labels, value(sum)));
        self.registry.register(name, help, Family { kind, series: series.collect() });
    }

    pub(super) fn histogram(&mut self, name: &str, help: &str, all: Vec<(Labels, Latencies)>) {
        let all = all.into_iter().map(|(labels, it)| {
            let sum = it.sum().as_secs_f64();
            let count = it.count();
            (escaped(&labels), SeriesValue::Histogram { sum, count, buckets: it.by_doubling() })
        });
        let family = Family { kind: MetricType::Histogram, series: all.collect() };
        self.registry.register(name, help, family);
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
            ["#", word, name, rest] if self.counters.iter().any(|it| it == name) => {
                format!("# {word} {name}_total {rest}\n")
            }
            ["#", "EOF"] => String::new(),
            _ => format!("{line}\n"),
        }
    }
}

/// Rows with their labels. Each metric is a column.
pub(super) struct MetricsTable<'a, T> {
    page: &'a mut MetricsPage,
    labels: Vec<Labels>,
    rows: Vec<T>,
}

impl<T> MetricsTable<'_, T> {
    pub(super) fn gauge<F: MetricValue>(&mut self, name: &str, help: &str, of: fn(&T) -> F) {
        self.page
            .add(name, help, MetricType::Gauge, &self.labels, &|at| of(&self.rows[at]).value());
    }

    pub(super) fn counter<F: MetricValue>(&mut self, name: &str, help: &str, of: fn(&T) -> F) {
        self.page
            .add(name, help, MetricType::Counter, &self.labels, &|at| of(&self.rows[at]).value());
    }
}

/// prometheus-client writes label values as they are.
fn escaped(labels: &Labels) -> Labels {
    let escape = |it: &str| it.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
    labels.iter().map(|(name, value)| (*name, escape(value))).collect()
}

/// All series of one metric.
#[derive(Debug)]
struct Family {
    kind: MetricType,
    series: Vec<(Labels, SeriesValue)>,
}

#[derive(Debug)]
enum SeriesValue {
    Gauge(f64),
    Counter(f64),
    Histogram { sum: f64, count: u64, buckets: Vec<(f64, u64)> },
}

impl EncodeMetric for Family {
    fn encode(&self, mut encoder: MetricEncoder<'_>) -> fmt::Result {
        self.series.iter().try_for_each(|(labels, value)| match labels.is_empty() {
            true => value.encode(&mut encoder),
            false => value.encode(&mut encoder.encode_family(labels)?),
        })
    }

    fn metric_type(&self) -> MetricType {
        self.kind
    }
}

impl SeriesValue {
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

    fn text(format: Format, fill: impl FnOnce(&mut MetricsPage)) -> String {
        let mut page = MetricsPage::new();
        fill(&mut page);
        page.into_text(format)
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
