// What surrounds every view: the navigation, the cluster's health, and the state of the connection.

import { kept, token } from "./api.js";
import { h } from "./dom.js";
import { second, sentence } from "./format.js";
import { LOGO, badge, icon, notice } from "./widgets.js";

const THEMES = [null, "light", "dark"];
const theme = kept("localStorage", "greenroom theme");

export function applyTheme() {
  document.documentElement.style.colorScheme = theme.get() ?? "";
}

function tools({ redraw, signOut }) {
  const button = (name, label, onclick) =>
    h(
      "button",
      { type: "button", id: name, title: label, onclick },
      icon(name),
      h("span", {}, label),
    );
  function nextTheme() {
    theme.set(THEMES[(THEMES.indexOf(theme.get()) + 1) % THEMES.length]);
    applyTheme();
    redraw();
  }
  return [
    button("theme", `${sentence(theme.get() ?? "system")} theme`, nextTheme),
    token.get() != null && button("leave", "Sign out", signOut),
  ];
}

function outage(cluster, error) {
  const who = cluster.node ? `Node ${cluster.node}, which serves this page,` : "The node";
  const what = error.status ? `gives no figures: ${error.message}` : "does not answer";
  const shown = cluster.time ? ` What you see is from ${second(cluster.time)}.` : "";
  const rest = `${shown} The page keeps trying, and every other node serves it too.`;
  return notice("bad", h("b", {}, `${who} ${what}.`), rest);
}

export function shell(page, views, content) {
  const { cluster, view, error } = page;
  const [tone, health] = error
    ? ["bad", "No contact"]
    : cluster.time
      ? cluster.health
      : ["faint", "Connecting"];
  document.title = [tone !== "good" && health, views[view].title, cluster.name, "Greenroom"]
    .filter(Boolean)
    .join(" · ");
  const link = ([name, { title }]) =>
    h(
      "a",
      { href: `#${name}`, title, "aria-current": name === view && "page" },
      icon(name),
      h("span", {}, title),
    );
  const skip = () => document.querySelector("main").focus();
  return [
    h("button", { class: "skip", onclick: skip }, "Skip to the content"),
    h(
      "div",
      { class: "side" },
      h(
        "div",
        { class: "brand" },
        h("img", { src: LOGO, alt: "", width: 26, height: 26 }),
        h("span", {}, "Greenroom"),
      ),
      h("nav", { "aria-label": "Views" }, Object.entries(views).map(link)),
      h("div", { class: "tools" }, tools(page)),
    ),
    h(
      "main",
      { tabindex: -1 },
      h(
        "header",
        {},
        h("h1", {}, views[view].title),
        h("span", { id: "health", role: "status" }, badge(health, `${tone} dotted`)),
        cluster.time &&
          h(
            "p",
            {},
            "Cluster ",
            h("b", {}, cluster.name),
            ", seen from ",
            h("b", {}, cluster.node),
          ),
      ),
      h("div", { id: "outage", role: "alert" }, error && outage(cluster, error)),
      h("div", { class: error ? "view stale" : "view", "data-key": view }, content),
    ),
  ];
}
