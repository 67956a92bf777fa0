// Each node's load over time.

import { timeline } from "../charts.js";
import { canvas, h } from "../dom.js";
import { clockTimes, count, figure, minute, second, short } from "../format.js";
import { PACE } from "../live.js";
import { card, choices, nodeName } from "../widgets.js";

const SPANS = [
  ["1", "1 min"],
  ["", "5 min"],
  ["15", "15 min"],
];

const CHARTS = [
  ["Utilisation", (it) => it.utilisation * 100, { format: (it) => `${count(it)} %`, reach: 10 }],
  ["Messages a second", (it) => it.messages_per_second],
  ["Latency, p95, ms", (it) => it.latency_p95_ms, { format: figure, whole: false }],
  ["Run queues", (it) => it.run_queue],
  ["Mailbox depth", (it) => it.mailbox_depth],
  ["Pool workers", (it) => it.workers],
];

// With more nodes than colours, each chart names its own highest.
const NAMED_ONCE = 8;

const pointer = {};

// The line breaks where the node took no samples.
function points(samples, read) {
  return samples.flatMap((sample, at) => {
    const point = [sample.time, read(sample)];
    return sample.time - samples[at - 1]?.time > 3 * PACE
      ? [[sample.time - PACE, null], point]
      : [point];
  });
}

export function load({ cluster, chosen, href }) {
  const [span] = SPANS.find(([value]) => value === chosen.minutes) ?? SPANS[1];
  const [from, until] = [cluster.time - (span || 5) * 60_000, cluster.time];
  const clock = span === "1" ? second : minute;
  const times = (from, until, apart) =>
    clockTimes(from, until, Math.max(apart * 0.7, span === "1" ? 0 : 60_000));
  function draw(parent) {
    const charts = timeline(parent, { from, until, clock, times, pointer, plot: 96 });
    for (const [title, read, options] of CHARTS) {
      const series = cluster.nodes.map(({ name, tone, samples }) => ({
        name,
        tone,
        points: points(
          samples.filter((it) => it.time >= from),
          read,
        ),
      }));
      charts.lines(title, series, { latest: true, format: count, tick: short, ...options });
    }
  }
  const spans = choices("Time shown", SPANS, span, (minutes) => href({ minutes }));
  const legend =
    cluster.nodes.length <= NAMED_ONCE && cluster.nodes.map((it) => nodeName(cluster, it.name));
  const aside = h("div", { class: legend ? "how legend" : "how" }, legend, spans);
  return card("load", "Load", aside, canvas({}, draw));
}
