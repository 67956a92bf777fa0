// The capacity plan: the forecast of load, what each horizon needs, and what runs out first.

import { request } from "../api.js";
import { timeline } from "../charts.js";
import { canvas, h } from "../dom.js";
import {
  bytes,
  clockTimes,
  count,
  date,
  day,
  figure,
  percent,
  plural,
  sentence,
  short,
} from "../format.js";
import { bar, card, choices, empty, faint, loaded, table, tiles } from "../widgets.js";

// A plan computes for up to seconds, and its history grows by the hour.
const PACE = 5 * 60_000;

const HOUR = 3_600_000;
const PAST_SHOWN = 14 * 24 * HOUR;
const GROWTHS = [
  ["", "As it trends"],
  ["1.5", "× 1.5"],
  ["2", "× 2"],
  ["5", "× 5"],
];
const HORIZONS = {
  week: "1 week",
  month: "1 month",
  quarter: "3 months",
  half_year: "6 months",
  year: "1 year",
};
const MEASURES = {
  load: "Messages a second",
  cpu: "Busy schedulers",
  memory: "Memory",
  actors: "Actors",
};

const pointer = {};

const measureName = (name) => MEASURES[name] ?? sentence(name.replace(":", " "));
const amount = (measure, value) => (measure === "memory" ? bytes(value) : figure(value));
const isReady = (outlook) => Object.keys(outlook.peaks).length > 0;

function range(measure, estimate) {
  if (!estimate) return faint("–");
  const [expected, low, high] = ["expected", "low", "high"].map((end) =>
    amount(measure, estimate[end]),
  );
  return [expected, low !== high && h("small", {}, `${low} to ${high}`)];
}

// The columns are in the order of their names, so none before `load` has a user's name or a comma.
function loadOf(csv) {
  const [head, ...rows] = csv.split("\n").map((line) => line.split(","));
  const column = head.indexOf("load");
  const timed = rows.map((row) => [Date.parse(row[0]), row[column] ? Number(row[column]) : null]);
  return timed.filter(([time]) => !Number.isNaN(time));
}

function forecast(plan, history = []) {
  const [week] = plan.horizons;
  const step = plan.step_hours * HOUR;
  const first = week.until_ms - week.load_by_step.length * step;
  const ahead = week.load_by_step.map((it, at) => [
    first + at * step,
    it.expected,
    it.low,
    it.high,
  ]);
  const past = history.filter(([time]) => time >= plan.history_until_ms - PAST_SHOWN);
  const series = [{ name: "recorded", tone: "faint", points: past }];
  if (ahead.length > 0) {
    series.push({
      name: `forecast, with its ${week.interval_percent} % interval`,
      tone: "colour-0",
      points: ahead,
    });
  }
  const all = [...past, ...ahead];
  const draw = (parent) =>
    timeline(parent, {
      from: all[0][0],
      until: all.at(-1)[0],
      clock: day,
      times,
      pointer,
      plot: 190,
    }).lines(MEASURES.load, series, { format: figure, tick: short, whole: false });
  const times = (from, until, apart) => clockTimes(from, until, Math.max(apart, 24 * HOUR));
  const learning =
    !isReady(week) &&
    empty(
      "Still learning the weekly cycle",
      `The first forecast needs ${week.days_needed} days of history, and there ${plan.history_days === 1 ? "is" : "are"} ${plan.history_days}. `,
      "To plan from a history that you already have, run ",
      h("code", {}, "greenroom plan --csv FILE"),
      ".",
    );
  return [all.length > 1 && canvas({}, draw), learning];
}

function verdict(plan) {
  const ready = plan.horizons.filter(isReady);
  if (ready.length === 0) return null;
  const [nearest, furthest] = [ready[0], ready.at(-1)];
  const first = plan.shortages.find((it) => it.expected_ms != null);
  const within = `within ${HORIZONS[furthest.horizon]}`;
  const load = nearest.peaks.load;
  return tiles([
    first
      ? ["Runs out first", measureName(first.measure), `on ${date(first.expected_ms)}`, "warn"]
      : ["Runs out first", "Nothing", within],
    ["Next week's peak", load ? figure(load.expected) : "–", "messages a second"],
    [
      `Nodes in ${HORIZONS[furthest.horizon]}`,
      furthest.nodes?.expected ?? "–",
      `${count(plan.nodes)} today`,
    ],
    ["History", plural(plan.history_days, "day"), `until ${date(plan.history_until_ms)}`],
  ]);
}

function horizons(plan) {
  const known = (cell) => (it) => (isReady(it) ? cell(it) : faint("–"));
  const history = ({ days_needed }) => {
    const days = Math.min(plan.history_days, days_needed);
    return h(
      "span",
      { class: "gauge" },
      bar(days / days_needed, "good"),
      faint(`${days} of ${days_needed} days`),
    );
  };
  const columns = [
    ["Horizon", (it) => h("b", {}, HORIZONS[it.horizon] ?? it.horizon)],
    ["History", history],
    ["Until", known((it) => date(it.until_ms))],
    ["Interval", (it) => `${it.interval_percent} %`, "number"],
    [MEASURES.load, (it) => range("load", it.peaks.load), "number"],
    ["Memory", (it) => range("memory", it.peaks.memory), "number"],
    ["Nodes", (it) => range("nodes", it.nodes), "number"],
  ];
  return card(
    "horizons",
    "Horizons",
    "The busiest hour of the week that ends at each",
    table("Horizons", columns, plan.horizons),
  );
}

function limits({ capacity, horizons: [week], shortages, nodes }) {
  if (Object.keys(capacity).length === 0) return null;
  const shortage = (measure, key) => {
    const time = shortages.find((it) => it.measure === measure)?.[key];
    return time == null ? faint("–") : date(time);
  };
  const use = ([measure, limit]) => {
    const share = week.peaks[measure]?.expected / limit;
    const tone = share > 1 ? "bad" : share > 0.8 ? "warn" : "good";
    return Number.isNaN(share)
      ? faint("–")
      : h("span", { class: "gauge" }, bar(share, tone), percent(share));
  };
  const columns = [
    ["Measure", ([measure]) => h("b", {}, measureName(measure)), "label"],
    ["Next week's peak", use],
    ["Capacity", ([measure, limit]) => amount(measure, limit), "number"],
    ["Runs out", ([measure]) => shortage(measure, "expected_ms"), "number"],
    ["At the earliest", ([measure]) => shortage(measure, "earliest_ms"), "number"],
  ];
  return card(
    "limits",
    "Limits",
    `Of ${plural(nodes, "node")}, less a reserve`,
    table("Limits", columns, Object.entries(capacity)),
  );
}

export const capacity = {
  title: "Capacity",
  draw({ feeds, chosen, href }) {
    const [growth] = GROWTHS.find(([value]) => value === chosen.growth) ?? GROWTHS[0];
    const feed = feeds.watch(`v1/plan?growth=${growth || 1}`, PACE);
    const history = feeds.watch("history", PACE, () =>
      request("v1/plan/history", { parse: loadOf }),
    );
    const plan = feed.data;
    const growths = choices("Growth", GROWTHS, growth, (growth) => href({ growth }));
    return [
      plan && verdict(plan),
      card(
        "forecast",
        "Forecast",
        growths,
        loaded(feed, (plan) => forecast(plan, history.data)),
      ),
      plan && [
        horizons(plan),
        limits(plan),
        plan.notes.map((note) => h("p", { class: "quiet" }, `${sentence(note)}.`)),
      ],
    ];
  },
};
