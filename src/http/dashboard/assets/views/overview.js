// The cluster at a glance: its figures, the ring, the nodes, what moves, and the load.

import { h } from "../dom.js";
import { bytes, count, duration, percent, plural, sentence, sum } from "../format.js";
import { badge, bar, card, empty, faint, nodeName, notice, table, tiles, when } from "../widgets.js";
import { load } from "./load.js";
import { ring } from "./ring.js";

// Hand-overs between the same nodes within this time are told as one.
const BURST = 15_000;
const MOVES_SHOWN = 4;
const SHARDS_NAMED = 5;

function figures({ members: nodes, status, moves }) {
  const { shards, total_actors, total_memory_bytes } = status;
  const up = nodes.filter((it) => it.state === "up").length;
  const led = shards.filter((it) => it.leader != null).length;
  const now = nodes.filter((it) => it.now);
  const total = (key) => sum(now.map((it) => it.now[key]));
  const worst = (key) =>
    now.filter((it) => it.now[key] != null).sort((a, b) => b.now[key] - a.now[key])[0];
  const [busiest, slowest] = [worst("utilisation"), worst("latency_p95_ms")];
  const of = (part, whole) => [count(part), faint(` / ${count(whole)}`)];
  const others = [...new Set(nodes.map((it) => it.state))].filter((state) => state !== "up");
  const notUp = others.map(
    (state) => `${nodes.filter((it) => it.state === state).length} ${state}`,
  );
  const moving = moves.length > 0 ? `${count(moves.length)} moving` : "none moving";
  return tiles([
    [
      "Nodes up",
      of(up, nodes.length),
      notUp.join(", ") || "all ready",
      up < nodes.length && "warn",
    ],
    ["Shards served", of(led, shards.length), moving, led < shards.length && "bad"],
    [
      "Messages a second",
      count(total("messages_per_second")),
      `${count(total("mailbox_depth"))} waiting`,
    ],
    [
      "Utilisation",
      busiest ? percent(total("utilisation") / now.length) : "–",
      busiest ? `${percent(busiest.now.utilisation)} on ${busiest.name}` : "no sample yet",
    ],
    [
      "Latency, p95",
      slowest ? duration(slowest.now.latency_p95_ms) : "–",
      slowest ? `highest, on ${slowest.name}` : "too few messages",
    ],
    ["Actors", count(total_actors), `${bytes(total_memory_bytes)} of memory`],
  ]);
}

// What waits for a person. The node writes commands between backticks.
function attention({ verdict }) {
  const parts = (text) => sentence(text).split(/`([^`]+)`$/);
  const row = (text) => {
    const [words, command] = parts(text);
    return notice("warn", words, command && h("code", {}, command));
  };
  const all = verdict.attention ?? [];
  return all.length > 0 && card("attention", "Needs attention", null, all.map(row));
}

function nodes(cluster) {
  const known = (cell) => (node) => (node.answers ? cell(node) : faint("–"));
  const site = (node) =>
    [node.isClient && "client", node.region, node.zone].filter(Boolean).join(" · ");
  const busy = ({ now, tone }) =>
    now
      ? h("span", { class: "gauge" }, bar(now.utilisation, tone), percent(now.utilisation))
      : faint("–");
  const failures = ({ name, failures }) =>
    h("a", { href: `#supervision?node=${encodeURIComponent(name)}` }, count(failures));
  const columns = [
    ["Node", (it) => [nodeName(cluster, it.name), site(it) && h("small", {}, site(it))]],
    ["State", (it) => badge(it.state)],
    ["Utilisation", busy],
    ["Leads", (it) => count(it.leads.length), "number"],
    ["Replicas", (it) => count(it.replicas), "number"],
    ["Actors", known((it) => count(it.actors)), "number"],
    ["Failures", known(failures), "number"],
    ["Memory", known((it) => bytes(it.memory_bytes)), "number"],
    ["Up for", known((it) => duration(Math.max(1, it.uptime_seconds) * 1000)), "number"],
  ];
  return card(
    "nodes",
    "Nodes",
    null,
    table("Nodes", columns, cluster.nodes, (it) => it.name),
  );
}

// The latest first.
function bursts(handovers) {
  const all = [];
  for (const { from, to, shard, time } of handovers.toReversed()) {
    const same = all.find((it) => it.from === from && it.to === to && it.time - time < BURST);
    if (!same) all.push({ from, to, time, shards: [shard] });
    else if (!same.shards.includes(shard)) same.shards.push(shard);
  }
  return all;
}

function moves(cluster) {
  const name = (node) => nodeName(cluster, node);
  const row = (what, how, state) =>
    h("li", {}, h("b", {}, what), h("span", { class: "how" }, how), state);
  const underWay = cluster.moves.map(({ shard, lead, adding, removing }) => {
    const steps = [
      adding.map((node) => [faint("copy to"), name(node)]),
      lead && [faint("lead to"), name(lead)],
      removing.map((node) => [faint("leave"), name(node)]),
    ];
    return row(`Shard ${shard}`, steps, badge("moving", "info"));
  });
  const done = bursts(cluster.handovers).map(({ from, to, time, shards }) => {
    const named = shards
      .toSorted((a, b) => a - b)
      .slice(0, SHARDS_NAMED)
      .join(", ");
    const which = `${shards.length > 1 ? "shards" : "shard"} ${named}${shards.length > SHARDS_NAMED ? ", …" : ""}`;
    return row(
      plural(shards.length, "lead"),
      [name(from), faint("→"), name(to), faint(which)],
      when(time),
    );
  });
  const rows = [...underWay, ...done].slice(0, MOVES_SHOWN);
  const none = empty(
    "No shard has moved",
    "Leads move when a node joins, leaves or is overloaded.",
  );
  const aside = underWay.length > 0 && `${count(underWay.length)} under way`;
  return card("moves", "Moves", aside, rows.length > 0 ? h("ul", {}, rows) : none);
}

export const overview = {
  title: "Overview",
  draw: (page) => [
    attention(page.cluster),
    figures(page.cluster),
    h(
      "div",
      { class: "placement" },
      ring(page),
      h("div", { class: "stack" }, nodes(page.cluster), moves(page.cluster)),
    ),
    load(page),
  ],
};
