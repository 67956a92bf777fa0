// The cluster as the page knows it: the latest answer, and each node's samples on this browser's
// clock. Nodes give times since their own start, so no two clocks have to agree.

import { request } from "./api.js";

// The pace of the nodes' samples, and how far back they go.
export const PACE = 2000;
const REMEMBERED = 15 * 60_000;

// A node waits a second for the others. One that takes this long is as good as away.
const TIMEOUT = 6000;

const COLOURS = 8;

export class Cluster {
  // By node: `{ generation, origin, heard, samples }`.
  #pasts = new Map();
  #tones = new Map();

  async load() {
    // Far enough back that a node which answers again leaves no gap.
    const heard = this.nodes?.filter((it) => it.answers).map((it) => it.heard) ?? [0];
    const span = Math.min(REMEMBERED, Date.now() - Math.min(...heard) + 2 * PACE);
    const path = `v1/dashboard/live?span_ms=${Math.max(0, span)}`;
    this.#take(await request(path, { timeout: TIMEOUT }), Date.now(), span);
    return this;
  }

  // A node keeps its colour for as long as the page is open.
  tone(name) {
    if (!this.#tones.has(name)) this.#tones.set(name, `colour-${this.#tones.size % COLOURS}`);
    return this.#tones.get(name);
  }

  #take(live, time, span) {
    const { status } = live;
    this.verdict = live.health;
    const recent = new Map(Object.entries(live.recent));
    const all = [...status.nodes, ...status.clients.map((it) => ({ ...it, isClient: true }))];
    const names = new Set(all.map((it) => it.name));
    for (const name of this.#pasts.keys()) if (!names.has(name)) this.#pasts.delete(name);
    this.nodes = all.map((node) => {
      const report = recent.get(node.name);
      const past = this.#extend(node.name, report, time, span);
      const last = past.samples.at(-1);
      return {
        ...node,
        tone: this.tone(node.name),
        answers: report != null,
        failures: report?.failures ?? 0,
        samples: past.samples,
        heard: past.heard,
        now: report && last?.time > time - 4 * PACE ? last : null,
        leads: status.shards.filter((shard) => shard.leader === node.name),
        replicas: status.shards.filter((shard) => shard.replicas.includes(node.name)).length,
      };
    });
    const started = time - live.uptime_ms;
    this.handovers = live.handovers.map((it) => ({ ...it, time: started + it.at_ms }));
    Object.assign(this, { time, status, name: live.cluster, node: live.node, moves: live.moves });
  }

  #extend(name, report, time, span) {
    if (!this.#pasts.has(name)) this.#pasts.set(name, { heard: 0, samples: [] });
    const past = this.#pasts.get(name);
    if (report) {
      const origin = time - report.uptime_ms;
      // A sleep of either machine, or a step of this clock, moves the origin.
      if (past.generation !== report.generation || Math.abs(origin - past.origin) > TIMEOUT) {
        Object.assign(past, { generation: report.generation, origin });
      }
      const fresh = report.samples.map((it) => ({ ...it, time: past.origin + it.at_ms }));
      const older = past.samples.filter((it) => it.time < (fresh[0]?.time ?? Infinity));
      past.samples = [...older, ...fresh];
      // If the answer does not reach back to the last one, the next request does.
      if (span >= Math.min(REMEMBERED, time - past.heard)) past.heard = time;
    }
    past.samples = past.samples.filter((it) => it.time > time - REMEMBERED);
    return past;
  }

  // The nodes that can host shards.
  get members() {
    return this.nodes.filter((it) => !it.isClient);
  }

  // The node's verdict, as `greenroom status` gives it: its tone, and its first reasons.
  get health() {
    const { verdict, reasons, attention } = this.verdict;
    if (verdict === "healthy") {
      return attention?.length > 0 ? ["warn", "Healthy, but needs attention"] : ["good", "Healthy"];
    }
    const text = reasons.slice(0, 2).join("; ");
    return [verdict === "degraded" ? "warn" : "bad", text[0].toUpperCase() + text.slice(1)];
  }
}
