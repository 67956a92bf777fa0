// One workflow: where it stands, its steps over time, and the events of its present run.

import { exactly, request } from "../api.js";
import { h } from "../dom.js";
import { count, duration, moment, plural, sentence, words } from "../format.js";
import { badge, bar, card, empty, faint, loaded, notice, table, tiles } from "../widgets.js";

const PACE = 2000;

// A history may have tens of thousands of events, and a payload a megabyte.
const EVENTS_SHOWN = 200;
const STEPS_SHOWN = 40;
const CHARS_SHOWN = 20_000;
const CHARS_INLINE = 80;

const BEGINNINGS = ["activity_scheduled", "timer_started", "child_started", "entity_called"];

const WARNINGS = {
  long_history: "Its history has reached a fifth of its limit.",
  large_payload: "A payload has reached a quarter of the limit.",
  many_pending: "Half as many steps as the limit allows have been pending at once.",
  bad_signal: "A signal could not be decoded, and was skipped.",
  held_back: "It is held back, because a target of its messages does not keep up.",
};

function eventTone({ event, error }) {
  if (error || event === "terminated") return "bad";
  return /completed|replied|received|fired/.test(event) ? "good" : "faint";
}

function payload(value) {
  const line = JSON.stringify(value);
  if (line.length <= CHARS_INLINE) return h("code", {}, line);
  const text = JSON.stringify(value, null, 2);
  const whole = text.length > CHARS_SHOWN ? `${text.slice(0, CHARS_SHOWN)}…` : text;
  return h(
    "details",
    {},
    h("summary", {}, h("code", {}, `${line.slice(0, CHARS_INLINE)}…`)),
    h("pre", {}, whole),
  );
}

function standing(it, { href }) {
  const back = h("a", { href: href({ of: "", id: "" }) }, "← All workflows");
  const head = h(
    "div",
    { class: "how subject" },
    h("h2", {}, it.id),
    badge(it.status),
    it.cancel_requested && badge("asked to cancel", "warn"),
  );
  const { blockage } = it;
  const warning = (name) => notice("warn", WARNINGS[name] ?? words(name));
  return [
    h("div", {}, back, head),
    tiles([
      ["Type", it.type, `run ${count(it.run)}`],
      [
        it.ended_ms ? "Took" : "Running for",
        duration((it.ended_ms ?? Date.now()) - it.started_ms),
        `from ${moment(it.started_ms)}`,
      ],
      ["Events", count(it.events), `${plural(it.signals_waiting, "signal")} waiting`],
      [
        "Open activities",
        count(it.activities.length),
        it.wakes_ms ? `next timer ${moment(it.wakes_ms)}` : "no timer is set",
      ],
    ]),
    h(
      "div",
      { class: "notices" },
      it.error && notice("bad", it.error),
      blockage && !it.error?.includes(blockage.fix) && notice("info", `${sentence(blockage.fix)}.`),
      it.warnings.map(warning),
    ),
  ];
}

function activities(open) {
  const columns = [
    ["Activity", (it) => it.name],
    ["Queue", (it) => it.queue],
    ["State", (it) => badge(it.state)],
    ["Attempt", (it) => count(it.attempt), "number"],
    ["Last error", (it) => it.error, "prose"],
  ];
  return (
    open.length > 0 &&
    card("activities", "Open activities", null, table("Open activities", columns, open))
  );
}

function calls(pending = []) {
  const columns = [
    ["Entity", (it) => `${it.entity}/${it.key}`, "prose"],
    ["Command", (it) => it.command],
    ["State", (it) => badge(it.withdrawing ? "withdrawing" : "waiting")],
    ["Last error", (it) => it.error, "prose"],
  ];
  return (
    pending.length > 0 &&
    card("calls", "Pending calls", null, table("Pending calls", columns, pending))
  );
}

// Each step from its command to its end, on the axis of the whole run.
function steps(events, endedAt) {
  const all = new Map();
  for (const it of events) {
    if (BEGINNINGS.includes(it.event)) all.set(it.step, { begin: it });
    else if (all.has(it.step)) all.get(it.step).end = it;
  }
  if (all.size === 0) return null;
  const shown = [...all.values()].slice(-STEPS_SHOWN);
  const from = shown.length < all.size ? shown[0].begin.time_ms : events[0].time_ms;
  const until = Math.max(endedAt ?? Date.now(), events.at(-1).time_ms, from + 1);
  const share = (time) => (time - from) / (until - from);
  const endOf = ({ end }) => end?.time_ms ?? until;
  const tone = ({ begin, end }) =>
    !end ? "info" : begin.compensation && !end.error ? "colour-1" : eventTone(end);
  const span = (it) => {
    const left = Math.min(0.994, share(it.begin.time_ms));
    return bar(Math.max(share(endOf(it)), left + 0.006), tone(it), left);
  };
  const outcome = ({ end }) => (end ? end.event.split("_").at(-1) : "open");
  const columns = [
    [
      "Step",
      ({ begin }) => [
        begin.name || begin.event.split("_")[0],
        begin.compensation && faint(" compensation"),
      ],
    ],
    ["Time", span, "span"],
    ["Outcome", outcome],
    ["Took", (it) => duration(endOf(it) - it.begin.time_ms), "number"],
  ];
  const aside = shown.length < all.size && `The last ${STEPS_SHOWN} of ${count(all.size)}`;
  return card("steps", "Steps", aside, table("Steps", columns, shown));
}

function log(events, { chosen, href }) {
  const shown = Math.max(EVENTS_SHOWN, Number(chosen.events) || 0);
  const numbered = events.map((it, at) => ({ ...it, number: at + 1 })).slice(-shown);
  const detail = (it) => [
    it.error && h("span", { class: "fault" }, it.error.message),
    "value" in it && it.value !== null && payload(it.value),
    it.target && faint(` for ${it.target}`),
    it.duration_ms > 0 && faint(` for ${duration(it.duration_ms)}`),
    it.attempts > 1 && faint(` after ${count(it.attempts)} attempts`),
  ];
  const columns = [
    ["#", (it) => faint(it.number), "number"],
    [
      "After",
      (it) => h("time", { title: moment(it.time_ms) }, duration(it.time_ms - events[0].time_ms)),
      "number",
    ],
    ["Event", (it) => h("span", { class: `node ${eventTone(it)}` }, sentence(words(it.event)))],
    ["Name", (it) => it.name],
    ["Detail", detail, "prose"],
  ];
  const earlier =
    events.length > shown &&
    h("a", { href: href({ events: shown + EVENTS_SHOWN }) }, "Show earlier events");
  return card(
    "history",
    "History",
    earlier,
    table("History", columns, numbered, (it) => it.number),
  );
}

export function history(page, type, id) {
  // A browser takes these for steps in a path, however they are encoded.
  if (id === "." || id === "..") {
    return card(
      "history",
      id,
      null,
      empty(
        "A browser cannot ask for this id",
        "Use ",
        h("code", {}, "greenroom workflow history"),
        ".",
      ),
    );
  }
  const path = `v1/workflows/${encodeURIComponent(type)}/${encodeURIComponent(id)}`;
  let last = null;
  // The history is fetched again only when it has changed.
  const feed = page.feeds.watch(path, PACE, async () => {
    const state = await request(path);
    const mark = [state.started_ms, state.run, state.events].join();
    const events =
      last?.mark === mark ? last.events : await request(`${path}/history`, { parse: exactly });
    return (last = { state, events, mark });
  });
  if (!feed.data)
    return card(
      "history",
      id,
      h("a", { href: page.href({ of: "", id: "" }) }, "All workflows"),
      loaded(feed),
    );
  const { state, events } = feed.data;
  return [
    feed.error?.status > 0 && notice("warn", `This is out of date: ${feed.error.message}.`),
    standing(state, page),
    activities(state.activities),
    calls(state.calls),
    events.length > 0 && [steps(events, state.ended_ms), log(events, page)],
  ];
}
