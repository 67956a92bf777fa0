// The architects' decisions: what each expected, and what came of it.

import { request } from "../api.js";
import { h } from "../dom.js";
import { count, figure, sentence, words } from "../format.js";
import {
  badge,
  bar,
  card,
  choices,
  empty,
  faint,
  loaded,
  nodeName,
  notice,
  tiles,
  toneOf,
  when,
} from "../widgets.js";

const PATH = "v1/scaling/decisions";
const PACE = 4000;
const SHOWN = 50;
const OUTCOMES = ["pending", "verified", "reverted", "recommended", "rejected"];

// What became of approvals that were given here, by decision: `[tone, text]`.
const approvals = new Map();

const keyOf = ({ node, id }) => `${node}/${id}`;

// For each figure that was predicted: as it was, as it should become, and as it became.
function comparison({ evidence, predicted, observed, outcome }) {
  return Object.keys(predicted).map((name) => {
    const rows = [
      ["Before", evidence[name], "faint"],
      ["Predicted", predicted[name], "info"],
      ["Observed", observed[name], toneOf(outcome)],
    ].filter(([label, value]) => value != null || label === "Observed");
    const most = Math.max(...rows.map(([, value]) => Math.abs(value ?? 0)));
    const row = ([label, value, tone]) => [
      h("dt", {}, label),
      value == null
        ? h("dd", { class: "unseen" }, outcome === "pending" ? "being measured" : "not measured")
        : h("dd", {}, bar(Math.abs(value) / most, tone), h("span", {}, figure(value))),
    ];
    return h(
      "figure",
      {},
      h("figcaption", {}, sentence(words(name)).replace(/ ms$/, ", ms").replace(/ mib$/, ", MiB")),
      h("dl", {}, rows.map(row)),
    );
  });
}

function measurements({ evidence, predicted, observed }) {
  const after = Object.entries(observed).filter(([name]) => !Object.hasOwn(predicted, name));
  const all = [
    ...Object.entries(evidence),
    ...after.map(([name, value]) => [`${name} afterwards`, value]),
  ];
  const pair = ([name, value]) =>
    h("li", {}, faint(words(name)), ` ${value == null ? "–" : figure(value)}`);
  return (
    all.length > 0 && h("details", {}, h("summary", {}, "Evidence"), h("ul", {}, all.map(pair)))
  );
}

function approval(decision, { feeds, redraw }) {
  async function onclick() {
    const tell = (...news) => (approvals.set(keyOf(decision), news), redraw());
    tell("info", "Approving…");
    try {
      await request(`${PATH}/${encodeURIComponent(decision.node)}/${decision.id}/approve`, {
        method: "POST",
      });
      tell("good", "Approved. The architect checks it once more with fresh figures.");
    } catch (error) {
      tell("bad", `${sentence(error.message)}.`);
    }
    feeds.refresh((feed) => feed.key === PATH);
  }
  const news = approvals.get(keyOf(decision));
  return [
    decision.awaits_approval &&
      h("button", { type: "button", class: "primary", onclick }, "Approve"),
    news && decision.outcome === "recommended" && notice(...news),
  ];
}

function entry(decision, page) {
  const { action, target, node, id, time_ms, summary, reason, outcome, is_current } = decision;
  const hasLapsed = !is_current && ["recommended", "rejected"].includes(outcome);
  const head = [
    h("h3", {}, sentence(words(action))),
    target && h("code", {}, target),
    badge(outcome),
  ];
  const origin = [
    nodeName(page.cluster, node),
    faint(`#${id}`),
    when(time_ms),
    hasLapsed && faint("its cause has passed"),
  ];
  const story = h(
    "div",
    {},
    h("div", { class: "how" }, head),
    h("p", {}, `${sentence(summary)}.`, reason && faint(` ${sentence(reason)}.`)),
    h("div", { class: "how origin" }, origin),
    measurements(decision),
    approval(decision, page),
  );
  return h(
    "li",
    { "data-key": keyOf(decision) },
    story,
    h("div", { class: "effects" }, comparison(decision)),
  );
}

function list(all, outcome, page) {
  const matching = all.filter((it) => !outcome || it.outcome === outcome).toReversed();
  if (matching.length === 0) {
    const hint = "The architect acts when work waits, a shard is hot or a node is lost.";
    return empty(outcome ? `No decision is ${outcome}` : "No decisions yet", hint);
  }
  const shown = Math.max(SHOWN, Number(page.chosen.shown) || 0);
  const more = h(
    "a",
    { href: page.href({ shown: shown + SHOWN }) },
    `Show more of ${count(matching.length)}`,
  );
  return [
    h(
      "ol",
      {},
      matching.slice(0, shown).map((it) => entry(it, page)),
    ),
    matching.length > shown && h("footer", {}, more),
  ];
}

export const architect = {
  title: "Architect",
  draw(page) {
    const { feeds, chosen, href } = page;
    const [feed, { data: scaling }] = [feeds.watch(PATH, PACE), feeds.watch("v1/scaling", PACE)];
    const all = feed.data ?? [];
    const tally = (outcome) => all.filter((it) => it.outcome === outcome).length;
    const waiting = all.filter((it) => it.awaits_approval).length;
    const outcome = OUTCOMES.find((it) => it === chosen.outcome) ?? "";
    const filters = [["", "All"], ...OUTCOMES.map((it) => [it, sentence(it)])];
    return [
      tiles([
        ["Mode", scaling ? sentence(scaling.mode) : "–", `on node ${page.cluster.node}`],
        [
          "Nodes wanted",
          scaling?.desired_nodes ?? "–",
          scaling && `${count(scaling.live_nodes)} alive`,
        ],
        ["Verified", count(tally("verified")), "helped as predicted"],
        ["Reverted", count(tally("reverted")), "did not help, and were undone"],
        [
          "Awaiting approval",
          count(waiting),
          `${count(tally("pending"))} being measured`,
          waiting > 0 && "warn",
        ],
      ]),
      card(
        "decisions",
        "Decisions",
        choices("Outcome", filters, outcome, (outcome) => href({ outcome, shown: "" })),
        loaded(feed, (all) => list(all, outcome, page)),
      ),
    ];
  },
};
