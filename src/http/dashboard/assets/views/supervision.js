// One node's supervision tree, and the actors that failed last.

import { request } from "../api.js";
import { h } from "../dom.js";
import { count, plural, words } from "../format.js";
import { PACE } from "../live.js";
import {
  badge,
  card,
  choices,
  empty,
  faint,
  icon,
  loaded,
  nodeName,
  table,
  when,
} from "../widgets.js";

// Further levels are not indented further, so that a deep tree still fits.
const INDENTS_MAX = 12;

// The supervisors that were folded, by node and id.
const folded = new Set();

// The rows in the order in which they are shown, each with its depth.
function unfold(rows, isFolded) {
  const below = Map.groupBy(rows, (row) => row.parent);
  function visit(row, depth) {
    const children = below.get(row.id) ?? [];
    if (!row.supervisor || isFolded(row)) return [{ ...row, depth }];
    const unlisted = row.supervisor.children - children.length;
    const rest = unlisted > 0 ? [{ id: `more ${row.id}`, unlisted, depth: depth + 1 }] : [];
    return [{ ...row, depth }, ...children.flatMap((child) => visit(child, depth + 1)), ...rest];
  }
  return visit(rows[0], 0);
}

function role({ supervisor, kind, name, restart, is_critical }, pools) {
  const pool = kind === "pool" && pools.find((it) => it.name === name);
  const facts = supervisor
    ? [
        supervisor.partitions
          ? plural(supervisor.partitions, "partition")
          : words(supervisor.strategy),
        plural(supervisor.children, "child", "children"),
      ]
    : pool
      ? [
          `${count(pool.busy)} of ${plural(pool.workers, "worker")} busy`,
          `${count(pool.queued)} queued`,
        ]
      : [restart];
  return [kind, ...facts, is_critical && "critical"].filter(Boolean).join(" · ");
}

function tree(node, { tree: { rows }, pools }, redraw) {
  const keyOf = (row) => `${node} ${row.id}`;
  const isFolded = (row) => folded.has(keyOf(row));
  function name(row) {
    const guides = Array.from({ length: Math.min(row.depth, INDENTS_MAX) }, () => h("i"));
    if (row.unlisted)
      return h("div", { class: "twig" }, guides, faint(`and ${count(row.unlisted)} more`));
    const text = h("span", {}, row.name ?? (row.parent == null ? "root" : `unnamed #${row.id}`));
    if (!row.supervisor) return h("div", { class: "twig" }, guides, icon(row.kind), text);
    function onclick() {
      if (!folded.delete(keyOf(row))) folded.add(keyOf(row));
      redraw();
    }
    const fold = h(
      "button",
      { type: "button", "aria-expanded": `${!isFolded(row)}`, onclick },
      icon("fold"),
      text,
    );
    return h("div", { class: "twig" }, guides, fold);
  }
  const listed = (cell) => (row) => !row.unlisted && cell(row);
  const restarts = ({ restarts, supervisor }) => [
    restarts > 0 ? badge(count(restarts), "warn") : !supervisor?.child_restarts && faint("0"),
    supervisor?.child_restarts > 0 && faint(` ${count(supervisor.child_restarts)} below`),
  ];
  const columns = [
    ["Name", name, "branch"],
    ["Role", listed((it) => faint(role(it, pools)))],
    ["State", listed((it) => badge(it.state))],
    ["Messages", listed((it) => !it.supervisor && count(it.handled)), "number"],
    ["Restarts", listed(restarts), "number"],
    ["Last restarted because it", (it) => it.last_exit, "prose"],
  ];
  return table("Supervision tree", columns, unfold(rows, isFolded), keyOf);
}

function failures({ tree: { failures }, time }) {
  if (failures.length === 0)
    return empty("No actor has failed", "Panics and missed deadlines are listed here.");
  const columns = [
    ["Actor", (it) => it.actor, "label"],
    ["Failures", (it) => count(it.count), "number"],
    ["Last", (it) => when(time - it.age_ms)],
    ["Cause", (it) => it.exit, "prose"],
  ];
  return table("Failures", columns, failures, (it) => it.actor);
}

export const supervision = {
  title: "Supervision",
  draw({ cluster, feeds, chosen, href, redraw }) {
    const name = chosen.node ?? cluster.node;
    const tab = (it) => [
      it.name,
      [nodeName(cluster, it.name), it.failures > 0 && badge(count(it.failures), "warn")],
    ];
    const tabs = h(
      "div",
      { class: "toolbar" },
      choices("Node", cluster.nodes.map(tab), name, (node) => href({ node })),
    );
    const node = cluster.nodes.find((it) => it.name === name);
    if (!node?.answers) {
      const why = node ? `Node ${name} does not answer` : `The cluster has no node ${name}`;
      return [tabs, card("tree", "Tree", null, empty(why, "Only a running node knows its tree."))];
    }
    const path = `v1/dashboard/supervision/${encodeURIComponent(name)}`;
    const feed = feeds.watch(path, PACE, async () => ({
      ...(await request(path)),
      time: Date.now(),
    }));
    const actors =
      feed.data && `${plural(feed.data.actors, "actor")}, with workers and sharded actors`;
    return [
      tabs,
      card(
        "tree",
        "Tree",
        actors,
        loaded(feed, (data) => tree(name, data, redraw)),
      ),
      feed.data && card("failures", "Latest failures", null, failures(feed.data)),
    ];
  },
};
