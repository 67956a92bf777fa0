// The ring. Each node has an arc with the shards that it leads; a shard's other replicas are inside
// it, and arrows show the leads that are moving or have just moved.

import { h, svg } from "../dom.js";
import { count, plural } from "../format.js";
import { card, empty, faint, nodeName } from "../widgets.js";

// Radii, in a square from -200 to 200.
const [NAMES, RIM, OUTER, INNER, TRACKS, ARROWS] = [183, 171, 165, 136, 18, 102];

// Arrows take turns at these many radii. The list of moves has what is too many to draw.
const LANES = 4;

// For how long a hand-over keeps its arrow.
const RECENT = 60_000;

// The shard that is pointed at, or that the keys have reached.
let picked = null;

// Angles are in turns, clockwise from the top.
const at = (radius, turn) =>
  [Math.sin, (it) => -Math.cos(it)].map((side) => +(radius * side(turn * 2 * Math.PI)).toFixed(2));

function arc(radius, from, until) {
  const flags = `${+(Math.abs(until - from) > 0.5)} ${+(until > from)}`;
  return `${at(radius, from)}A${radius} ${radius} 0 ${flags} ${at(radius, until)}`;
}

const sector = (outer, inner, from, until) =>
  `M${arc(outer, from, until)}L${arc(inner, until, from)}z`;

// A node that leads nothing keeps a place, so that its state can be seen.
function layOut(cluster) {
  const { shards } = cluster.status;
  const groups = cluster.members.map((it) => ({ ...it, shards: it.leads }));
  const orphans = shards.filter((it) => !groups.some((node) => node.name === it.leader));
  if (orphans.length > 0) groups.push({ name: "no leader", tone: "bad", shards: orphans });
  const least = Math.min(shards.length / 12, shards.length / groups.length / 2);
  const size = (group) => Math.max(least, group.shards.length);
  const gap = Math.min(0.014, 0.2 / groups.length);
  const unit = (1 - gap * groups.length) / groups.reduce((total, it) => total + size(it), 0);
  let next = gap / 2;
  return groups.map((group) => {
    const [from, until] = [next, next + size(group) * unit];
    next = until + gap;
    return { ...group, from, until, middle: (from + until) / 2, unit };
  });
}

function rim({ name, state, tone, from, until, middle, shards }, index) {
  const isBelow = middle > 0.25 && middle < 0.75;
  const path = isBelow ? arc(NAMES + 8, until, from) : arc(NAMES - 2, from, until);
  const full =
    state == null || state === "up" ? `${name} · ${shards.length}` : `${name} · ${state}`;
  const room = Math.floor(((until - from) * 2 * Math.PI * NAMES) / 8);
  const label =
    [full, name].find((it) => it.length <= room) ?? (room > 2 ? `…${name.slice(1 - room)}` : "");
  return svg(
    "g",
    { class: state === "down" ? "bad" : tone },
    svg("title", {}, full),
    shards.length === 0 && svg("path", { class: "vacant", d: sector(OUTER, INNER, from, until) }),
    svg("path", { class: "rim", d: `M${arc(RIM, from, until)}` }),
    svg("path", { id: `arc-${index}`, fill: "none", d: `M${path}` }),
    svg(
      "text",
      { class: "name" },
      svg("textPath", { href: `#arc-${index}`, startOffset: "50%" }, label),
    ),
  );
}

function cells(cluster, group, pick) {
  const [moving, down] = [
    cluster.moves.map((it) => it.shard),
    cluster.nodes.filter((it) => !it.answers),
  ];
  const first = group.middle - (group.shards.length * group.unit) / 2;
  const margin = Math.min(0.0011, group.unit / 8);
  return group.shards.map((shard, index) => {
    const [from, until] = [
      first + index * group.unit + margin,
      first + (index + 1) * group.unit - margin,
    ];
    const others = shard.replicas.filter((name) => name !== shard.leader);
    const depth = TRACKS / Math.max(2, others.length);
    const copies = others.map((name, track) => {
      const outer = INNER - 3 - track * depth;
      const kind = down.some((it) => it.name === name) ? "lost" : `copy ${cluster.tone(name)}`;
      return svg("path", { class: kind, d: sector(outer, outer - depth + 2.5, from, until) });
    });
    const kinds = ["shard", moving.includes(shard.id) && "moving", shard.id === picked && "picked"];
    return svg(
      "g",
      { class: kinds.filter(Boolean).join(" "), onpointerenter: () => pick(shard.id) },
      svg("path", { class: `lead ${group.tone}`, d: sector(OUTER, INNER, from, until) }),
      copies,
    );
  });
}

function arrows(cluster, groups) {
  const leaderOf = (id) => cluster.status.shards.find((it) => it.id === id)?.leader;
  const planned = cluster.moves.map((it) => ({
    from: leaderOf(it.shard),
    to: it.lead ?? it.adding[0],
    now: true,
  }));
  const recent = cluster.handovers.filter((it) => it.time > cluster.time - RECENT);
  const pairs = Map.groupBy([...recent, ...planned], (it) => JSON.stringify([it.from, it.to]));
  return [...pairs.values()].slice(-2 * LANES).map((same, index) => {
    const [from, to] = [same[0].from, same[0].to].map((name) =>
      groups.find((it) => it.name === name),
    );
    if (!from || !to) return null;
    // The shorter way round, and off the middles, so that one arrow's end is not the next's start.
    const way = (to.middle - from.middle + 1) % 1;
    const side = way < 0.5 ? 1 : -1;
    const aside = (group) => side * Math.min(0.04, (group.until - group.from) / 4);
    const begin = from.middle + aside(from);
    const end = from.middle + (way < 0.5 ? way : way - 1) - aside(to);
    const radius = ARROWS - 12 * (index % LANES);
    const tip = at(radius, end + (side * 1.6) / radius);
    return svg(
      "g",
      { class: `arrow ${to.tone}${same.at(-1).now ? " moving" : ""}` },
      svg("title", {}, `${plural(same.length, "shard")} from ${from.name} to ${to.name}`),
      svg("path", { class: "shaft", d: `M${arc(radius, begin, end)}` }),
      svg("path", { d: `M${at(radius + 5, end)}L${tip}L${at(radius - 5, end)}z` }),
    );
  });
}

export function ring({ cluster, redraw }) {
  const { shards } = cluster.status;
  if (shards.length === 0) {
    return card(
      "ring",
      "Ring",
      null,
      empty("No shards yet", "They appear once the cluster has been founded."),
    );
  }
  const groups = layOut(cluster);
  const order = groups.flatMap((group) => group.shards.map((it) => it.id));
  function pick(id) {
    if (id === picked) return;
    picked = id;
    redraw();
  }
  function onkeydown(event) {
    const step = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1 }[event.key];
    if (event.key === "Escape") pick(null);
    if (!step) return;
    event.preventDefault();
    pick(
      order.at((picked == null ? Math.min(step, 0) : order.indexOf(picked) + step) % order.length),
    );
  }
  const shard = shards.find((it) => it.id === picked);
  const leave = () => pick(null);
  const label = "Shards by their leaders. The arrow keys go through them.";
  const drawing = svg(
    "svg",
    {
      viewBox: "-200 -200 400 400",
      role: "group",
      "aria-label": label,
      tabindex: 0,
      onkeydown,
      onblur: leave,
      onpointerleave: leave,
    },
    groups.map(rim),
    groups.map((group) => cells(cluster, group, pick)),
    arrows(cluster, groups),
    svg("text", { class: "total", y: 6 }, shard ? `#${shard.id}` : count(shards.length)),
    svg("text", { class: "unit", y: 30 }, shard || shards.length === 1 ? "shard" : "shards"),
  );
  const name = (node) => nodeName(cluster, node);
  const caption = shard
    ? [
        faint(`Shard ${shard.id}: leader`),
        shard.leader ? name(shard.leader) : "none",
        faint("replicas"),
        shard.replicas.map(name),
      ]
    : faint("Leaders outside, their other replicas inside");
  return card(
    "ring",
    "Ring",
    null,
    drawing,
    h("p", { class: "how", "aria-live": "polite" }, caption),
  );
}
