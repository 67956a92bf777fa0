// Requests to the node that served the page, and their repetition.

const BASE = new URL("..", import.meta.url);

// Several nodes may be mounted on one origin. The token lasts as long as the tab.
const TOKEN_KEY = `greenroom token ${BASE.pathname}`;

// Beyond the node's own deadlines for what the page asks.
const TIMEOUT = 30_000;

export function kept(storage, key) {
  let value = null;
  const attempt = (use) => {
    try {
      use(window[storage]);
    } catch {
      // A browser may forbid storage; then what is kept lasts until the page is left.
    }
  };
  attempt((it) => (value = it.getItem(key)));
  return {
    get: () => value,
    set(next) {
      value = next;
      attempt((it) => (next == null ? it.removeItem(key) : it.setItem(key, next)));
    },
  };
}

export const token = kept("sessionStorage", TOKEN_KEY);

// `status` is 0 if there was no answer.
class Refusal extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

// Keeps the digits of a whole number that is too large for JavaScript, for showing as JSON.
export const exactly = (text) =>
  JSON.parse(text, (_, value, context) =>
    Number.isInteger(value) && !Number.isSafeInteger(value) && context?.source && JSON.rawJSON
      ? JSON.rawJSON(context.source)
      : value,
  );

export async function request(path, options = {}) {
  const { method = "GET", parse = JSON.parse, timeout = TIMEOUT, bearer = token.get() } = options;
  const headers = bearer == null ? {} : { authorization: `Bearer ${bearer}` };
  let response, text;
  try {
    const signal = AbortSignal.timeout(timeout);
    response = await fetch(new URL(path, BASE), { method, headers, signal, cache: "no-store" });
    text = await response.text();
  } catch {
    throw new Refusal(0, "the node does not answer");
  }
  if (response.ok) return parse(text);
  const isProblem = response.headers.get("content-type") === "application/problem+json";
  throw new Refusal(
    response.status,
    isProblem ? JSON.parse(text).detail : `HTTP ${response.status}`,
  );
}

// Repeats `load` for as long as each drawing of the page asks for it, and the page can be seen.
export class Feeds {
  #feeds = new Map();
  #wanted = new Set();

  constructor(changed) {
    this.changed = changed;
    document.addEventListener("visibilitychange", () => this.refresh());
  }

  // Gives `{ data, error }`; both are undefined at first. Data stays through an error.
  watch(key, pace, load = () => request(key)) {
    this.#wanted.add(key);
    if (!this.#feeds.has(key)) {
      this.#feeds.set(key, { key, pace, load });
      this.#run(this.#feeds.get(key));
    }
    return this.#feeds.get(key);
  }

  // Ends those that were not watched since the last call.
  sweep() {
    for (const [key, feed] of this.#feeds) {
      if (this.#wanted.has(key)) continue;
      clearTimeout(feed.timer);
      this.#feeds.delete(key);
    }
    this.#wanted.clear();
  }

  refresh(which = () => true) {
    [...this.#feeds.values()].filter(which).forEach((feed) => this.#run(feed));
  }

  async #run(feed) {
    clearTimeout(feed.timer);
    const isFirst = feed.data === undefined && feed.error === undefined;
    if (feed.isLoading || (document.hidden && !isFirst)) return;
    const began = performance.now();
    feed.isLoading = true;
    try {
      [feed.data, feed.error] = [await feed.load(), undefined];
    } catch (error) {
      feed.error = error;
    }
    feed.isLoading = false;
    if (this.#feeds.get(feed.key) !== feed) return;
    // What is slow to answer is asked less often, so that a page never becomes a cluster's load.
    const took = performance.now() - began;
    const pause = feed.error ? Math.min(feed.pace, 5000) : Math.max(feed.pace, 2 * took);
    feed.timer = setTimeout(() => this.#run(feed), pause);
    this.changed(feed);
  }
}
