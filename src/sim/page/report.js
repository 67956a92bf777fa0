// Lays out the report that the page holds as JSON. It follows charts.js in one module.
(() => {
  // A seed may have more digits than a number here can hold.
  const json = document.getElementById("report").textContent;
  const [report, seed] = [JSON.parse(json), /"seed":(\d+)/.exec(json)[1]];
  const { faults, samples, decisions } = report.timeline;
  const TONES = { verified: "good", reverted: "bad", pending: "warn" };

  const badge = (tone, text) => element("span", { class: `badge ${tone}` }, text);
  const section = (title, ...content) => element("section", {}, element("h2", {}, title), ...content);
  const row = (tag, cells) => element("tr", {}, cells.map((cell) => element(tag, {}, cell)));
  const table = (head, rows) => element("table", {}, row("th", head), rows.map((it) => row("td", it)));
  const millis = (value) => (value == null ? "none" : `${number(value)} ms`);
  const words = (name) => name.replaceAll("_", " ");

  function header() {
    const verdict = report.passed ? badge("good", "passed") : badge("bad", "failed");
    const runner = report.trace_hash ? `virtual time · trace ${report.trace_hash}` : "real processes";
    return element(
      "header",
      {},
      element("h1", {}, report.scenario, verdict),
      element("p", {}, report.description),
      element("p", {}, `seed ${seed} · ${seconds(report.ended_ms)} · ${runner}`),
    );
  }

  function figures() {
    const { calls, traffic } = report;
    const all = [
      ["Answered", calls.answered],
      ["Refused", calls.refused],
      ["Unknown", calls.unknown],
      ["Median", millis(calls.p50_ms)],
      ["99th percentile", millis(calls.p99_ms)],
    ];
    if (traffic) {
      all.push(["Gossip a node", `${number(traffic.gossip_bytes_per_node_second / 1000)} kB/s`]);
      all.push(["Replicas moved", traffic.replicas_moved]);
    }
    const tile = ([name, value]) =>
      element("div", {}, element("dt", {}, name), element("dd", {}, value.toLocaleString("en")));
    return element("dl", {}, all.map(tile));
  }

  function checks() {
    const made = report.checks.map(({ name, passed, detail }) => [
      passed ? badge("good", "ok") : badge("bad", "failed"),
      name,
      detail,
    ]);
    const limits = report.limits.map((limit) => [badge("warn", "note"), "", limit]);
    return section("Checks", table(["Verdict", "Check", "Finding"], [...made, ...limits]));
  }

  function decided() {
    const rows = decisions.map((it) => [
      seconds(it.time_ms),
      it.node,
      badge(TONES[it.outcome] ?? "faint", it.outcome),
      it.summary,
    ]);
    const body = table(["When", "Node", "Outcome", "Decision"], rows);
    return section("The architect's decisions", rows.length ? body : "It made none.");
  }

  function draw(parent) {
    parent.replaceChildren();
    const bands = faults.map((it) => ({ from: it.from_ms, until: it.until_ms, label: it.summary }));
    const until = Math.max(report.ended_ms, samples.at(-1)?.at_ms ?? 0);
    const charts = timeline(parent, { from: 0, until, bands });
    const series = (name, tone, read) => ({
      name,
      tone,
      points: samples.map((it, at) => [it.at_ms, read(it, it.at_ms - (samples[at - 1]?.at_ms ?? 0))]),
    });
    const rate = (key) => (it, span) => (span > 0 ? (it.calls[key] * 1000) / span : null);
    const names = [...new Set(samples.flatMap((it) => it.nodes.map((node) => node.name)))];
    names.sort((a, b) => a.length - b.length || a.localeCompare(b));
    const byNode = (key) =>
      names.map((name) => series(name, null, (it) => it.nodes.find((n) => n.name === name)?.[key]));

    if (bands.length) charts.spans("Faults", bands.map((it) => ({ ...it, tone: "bad" })));
    charts.lines("Calls a second", [
      series("answered", "good", rate("answered")),
      series("refused", "warn", rate("refused")),
      series("unknown", "bad", rate("unknown")),
    ]);
    const latency = [
      series("median", "colour-0", (it) => it.calls.p50_ms),
      series("99th percentile", "colour-3", (it) => it.calls.p99_ms),
    ];
    charts.lines("Latency", latency, { unit: " ms", log: true });
    charts.lines("Shards led", byNode("leads"));
    charts.lines("Workers", byNode("workers"));
    charts.lines("Mailbox depth", byNode("mailbox_depth"));
    // Many labels would make a tower of lanes; the table below has them all.
    const marks = decisions.map((it) => ({
      from: it.time_ms,
      label: decisions.length <= 12 ? `${it.node}: ${words(it.action)}` : "",
      hint: `${it.node}: ${it.summary} (${it.outcome})`,
      tone: TONES[it.outcome] ?? "faint",
    }));
    if (marks.length) charts.spans("Decisions", marks);
  }

  const charts = element("div");
  document.title = `${report.scenario}: ${report.passed ? "passed" : "failed"}`;
  const parts = [header(), figures(), checks(), section("Timeline", charts), decided()];
  document.querySelector("main").replaceChildren(...parts);
  draw(charts);
  addEventListener("resize", () => draw(charts));
})();
