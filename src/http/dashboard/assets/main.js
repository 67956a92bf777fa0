// Starts the page, and draws it whenever an answer arrives or the address changes.
//
// A view is `{ title, draw(page) }`. What is chosen in it is in the address, after the `#`.

import { Feeds, token } from "./api.js";
import { h, update } from "./dom.js";
import { Cluster, PACE } from "./live.js";
import { applyTheme, shell } from "./shell.js";
import { signIn } from "./sign-in.js";
import { architect } from "./views/architect.js";
import { capacity } from "./views/capacity.js";
import { overview } from "./views/overview.js";
import { supervision } from "./views/supervision.js";
import { workflows } from "./views/workflows.js";
import { LOGO } from "./widgets.js";

const VIEWS = { overview, supervision, architect, capacity, workflows };
const STYLES = ["charts.css", "shell.css", "views.css"];

let [cluster, isLocked, wasAway] = [new Cluster(), false, false];

const feeds = new Feeds(({ key, error }) => {
  if (error?.status === 401)
    return lock(token.get() == null ? "" : "The node no longer takes your token.");
  if (key === "live") {
    if (wasAway && !error) feeds.refresh((feed) => feed.error);
    wasAway = error != null;
  }
  draw();
});

function lock(complaint) {
  [cluster, isLocked] = [new Cluster(), true];
  token.set(null);
  feeds.sweep();
  signIn(complaint, () => {
    isLocked = false;
    document.body.replaceChildren();
    draw();
  });
}

function address() {
  const [, name, query] = /^#?([^?]*)\??(.*)$/s.exec(location.hash);
  const view = Object.hasOwn(VIEWS, name) ? name : "overview";
  return { view, chosen: Object.fromEntries(new URLSearchParams(query)) };
}

function draw() {
  if (isLocked) return;
  const { view, chosen } = address();
  // This address, with some choices changed; an empty one is left out.
  function href(changes) {
    const query = new URLSearchParams(
      Object.entries({ ...chosen, ...changes }).filter(([, it]) => it),
    );
    return `#${view}${query.size > 0 ? "?" : ""}${query}`;
  }
  const { error } = feeds.watch("live", PACE, () => cluster.load());
  const page = { cluster, feeds, view, chosen, href, error, redraw: draw, signOut: () => lock("") };
  // Until the first answer it is not known whether there is anything to show but the question for
  // the token.
  if (cluster.time || error) {
    update(document.body, shell(page, VIEWS, cluster.time && VIEWS[view].draw(page)));
  }
  feeds.sweep();
}

const style = (name) =>
  new Promise((done) => {
    const href = new URL(name, import.meta.url);
    document.head.append(h("link", { rel: "stylesheet", href, onload: done, onerror: done }));
  });

applyTheme();
document.querySelector("link[rel=icon]").href = LOGO;
await Promise.all(STYLES.map(style));
addEventListener("resize", draw);
addEventListener("hashchange", ({ oldURL }) => {
  draw();
  if (!new URL(oldURL).hash.startsWith(`#${address().view}`) && oldURL.includes("#"))
    scrollTo(0, 0);
});
draw();
