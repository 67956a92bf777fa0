// The parts that the views are made of.

import { h, svg } from "./dom.js";
import { ago, moment, sentence } from "./format.js";

const TONES = {
  good: ["up", "verified", "completed"],
  bad: ["down", "reverted", "failed", "blocked"],
  warn: ["suspect", "draining", "joining", "starting", "pending"],
  info: ["running", "recommended"],
};

export const toneOf = (state) =>
  Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "faint";

export const badge = (text, tone = toneOf(text)) => h("span", { class: `badge ${tone}` }, text);

export const faint = (...content) => h("span", { class: "quiet" }, content);

export const nodeName = (cluster, name) => h("span", { class: `node ${cluster.tone(name)}` }, name);

export const when = (time) => h("time", { title: moment(time) }, ago(time));

export function card(key, title, aside, ...content) {
  const head = h("header", {}, h("h2", {}, title), aside && h("div", { class: "aside" }, aside));
  return h("section", { class: "card", id: key, "data-key": key }, head, content);
}

export const empty = (title, ...hint) =>
  h("div", { class: "empty" }, h("b", {}, title), hint.length > 0 && h("p", {}, hint));

export const notice = (tone, ...content) => h("p", { class: `notice ${tone}` }, content);

// Each tile is `[name, value, note, tone]`.
export function tiles(all) {
  const tile = ([name, value, note, tone]) =>
    h(
      "div",
      { class: tone },
      h("dt", {}, name),
      h("dd", {}, value),
      h("dd", { class: "note" }, note),
    );
  return h("dl", { class: "tiles" }, all.map(tile));
}

// Each column is `[heading, cell of an item, class]`.
export function table(label, columns, items, keyOf) {
  const head = columns.map(([name, , kind]) => h("th", { scope: "col", class: kind }, name));
  const row = (item) =>
    h(
      "tr",
      { "data-key": keyOf?.(item) },
      columns.map(([, cell, kind]) => h("td", { class: kind }, cell(item))),
    );
  const body = [h("thead", {}, h("tr", {}, head)), h("tbody", {}, items.map(row))];
  return h("div", { class: "scroll" }, h("table", { "aria-label": label }, body));
}

// From `from` to `until`, as shares of its width.
export function bar(until, tone, from = 0) {
  const share = (value) => `${(100 * Math.min(1, Math.max(0, value || 0))).toFixed(1)}%`;
  const filled = svg("rect", { x: share(from), width: share(until - from), height: "100%", rx: 3 });
  return svg("svg", { class: `bar ${tone}`, "aria-hidden": "true" }, filled);
}

// Links of which one is chosen. Each is `[value, label]`.
export function choices(label, all, chosen, href) {
  const link = ([value, text]) =>
    h("a", { href: href(value), "aria-current": value === chosen && "true" }, text);
  return h("div", { class: "choices", role: "group", "aria-label": label }, all.map(link));
}

// What `draw` makes of a feed's data, or why there is none.
export function loaded({ data, error }, draw) {
  if (data === undefined) {
    return error ? empty("This cannot be shown", `${sentence(error.message)}.`) : empty("Loading…");
  }
  // The page as a whole says when the node is away.
  const stale = error?.status ? notice("warn", `This is out of date: ${error.message}.`) : null;
  return [h("div", {}, stale), draw(data)];
}

const ICONS = {
  overview:
    "M10 3a7 7 0 1 0 7 7M13 3.7A7 7 0 0 1 16.3 7M10 8.5a1.5 1.5 0 1 0 0 3a1.5 1.5 0 0 0 0-3",
  supervision: "M8 3h4v4H8zM2.5 13h4v4h-4zM13.5 13h4v4h-4zM10 7v3M4.5 13v-3h11v3",
  architect:
    "M3 6h7M14 6h3M3 14h3M10 14h7M12 4a2 2 0 1 0 0 4a2 2 0 0 0 0-4M8 12a2 2 0 1 0 0 4a2 2 0 0 0 0-4",
  capacity: "M3 3v14h14M6.5 12.5l3-3.5l2.5 2l4.5-5.5",
  workflows: "M3 4h7v3H3zM6.5 8.5h8v3h-8zM11 13h6v3h-6z",
  theme: "M10 3a7 7 0 1 0 0 14a7 7 0 0 0 0-14v14M10 7h6M10 10h7M10 13h6",
  leave: "M8 4H4v12h4M9 10h8M14 7l3 3l-3 3",
  pool: "M3.5 6.5h10v10h-10zM6.5 3.5h10v10",
  actor: "M10 5.5a4.5 4.5 0 1 0 0 9a4.5 4.5 0 0 0 0-9",
  fold: "M7.5 5l5 5l-5 5",
};

export const icon = (name) =>
  svg(
    "svg",
    { class: "icon", viewBox: "0 0 20 20", "aria-hidden": "true" },
    svg("path", { d: ICONS[name] }),
  );

export const LOGO = new URL("icon.svg", import.meta.url);
