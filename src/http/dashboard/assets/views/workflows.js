// The list of workflows, a page at a time.

import { h } from "../dom.js";
import { duration, plural, sentence } from "../format.js";
import { badge, card, choices, empty, faint, loaded, table, when } from "../widgets.js";
import { history } from "./history.js";

// A list has no index, and so may read thousands of workflows for one page.
const PACE = 5000;
const PAGE = 50;
const STATUSES = ["running", "blocked", "completed", "failed", "cancelled"];

// The types that have been seen, to suggest.
const types = new Set();

function filters({ chosen, href }, status) {
  function onsubmit(event) {
    event.preventDefault();
    location.hash = href({ ...Object.fromEntries(new FormData(event.target)), after: "" });
  }
  const field = (name, label, more) =>
    h("input", {
      type: "search",
      name,
      placeholder: label,
      "aria-label": label,
      value: chosen[name],
      ...more,
    });
  const all = [["", "All"], ...STATUSES.map((it) => [it, sentence(it)])];
  return h(
    "div",
    { class: "toolbar" },
    choices("Status", all, status, (status) => href({ status, after: "" })),
    h(
      "form",
      { role: "search", onsubmit },
      field("type", "Type", { list: "types" }),
      h(
        "datalist",
        { id: "types" },
        [...types].map((value) => h("option", { value })),
      ),
      field("prefix", "Id begins with"),
      h("button", {}, "Find"),
    ),
  );
}

function list({ workflows, next }, { chosen, href }) {
  const pages =
    (next || chosen.after) &&
    h(
      "footer",
      {},
      chosen.after && h("a", { href: href({ after: "" }) }, "First page"),
      next && h("a", { href: href({ after: next }) }, "Next page"),
    );
  if (workflows.length === 0 && next) {
    return [empty("None on this page", "A page reads only so many workflows."), pages];
  }
  if (workflows.length === 0) {
    const isNarrowed = chosen.status || chosen.type || chosen.prefix || chosen.after;
    const hint = [
      "Start one from your code, or with ",
      h("code", {}, "greenroom workflow start"),
      ".",
    ];
    return [isNarrowed ? empty("No workflow matches") : empty("No workflows yet", hint), pages];
  }
  const state = ({ status, failed_compensations: failed }) => [
    badge(status),
    failed > 0 && badge(plural(failed, "failed compensation"), "bad"),
  ];
  const columns = [
    ["Id", (it) => h("a", { href: href({ of: it.type, id: it.id }) }, it.id), "prose"],
    ["Type", (it) => it.type],
    ["Status", state],
    ["Started", (it) => when(it.started_ms), "number"],
    [
      "Took",
      (it) => (it.ended_ms == null ? faint("–") : duration(it.ended_ms - it.started_ms)),
      "number",
    ],
  ];
  const latestFirst = workflows.toSorted((a, b) => b.started_ms - a.started_ms);
  return [table("Workflows", columns, latestFirst, (it) => `${it.type}/${it.id}`), pages];
}

export const workflows = {
  title: "Workflows",
  draw(page) {
    const { of, id, type, prefix, after } = page.chosen;
    if (of && id) return history(page, of, id);
    const status = STATUSES.find((it) => it === page.chosen.status) ?? "";
    const asked = Object.entries({ status, type, prefix, after, limit: PAGE }).filter(
      ([, it]) => it,
    );
    const feed = page.feeds.watch(`v1/workflows?${new URLSearchParams(asked)}`, PACE);
    feed.data?.workflows.forEach((it) => types.add(it.type));
    const isPaged = feed.data?.next || after;
    const aside = isPaged
      ? "Pages follow the shards, not the time"
      : feed.data && plural(feed.data.workflows.length, "workflow");
    return [
      filters(page, status),
      card(
        "workflows",
        "Workflows",
        aside,
        loaded(feed, (data) => list(data, page)),
      ),
    ];
  },
};
