// Charts over time, in SVG, without dependencies. All text becomes text nodes.
//
//   const timeline = Charts.timeline(parent, { from, until, bands });   // milliseconds
//   timeline.spans(title, [{ from, until, label, tone }]);
//   timeline.lines(title, [{ name, points: [[time, value or null]], tone }], { unit, log });
//
// A timeline's charts share one axis and one cursor. To show new data, make it anew.
const Charts = (() => {
  "use strict";
  const [LEFT, RIGHT, TOP, PLOT, AXIS, LANE] = [46, 14, 8, 104, 22, 24];
  // More series than colours cannot be told apart, so only the highest are named.
  const COLOURS = 8;

  function fill(node, attributes, children) {
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    node.append(...children.flat().filter((child) => child != null));
    return node;
  }
  const element = (tag, attributes = {}, ...children) =>
    fill(document.createElement(tag), attributes, children);
  const shape = (tag, attributes = {}, ...children) =>
    fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

  const number = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });
  const seconds = (millis) => `${+(millis / 1000).toFixed(2)} s`;

  // The least of 1, 2 and 5 times a power of ten that reaches `value`.
  function round(value) {
    const power = 10 ** Math.floor(Math.log10(value));
    return [1, 2, 5, 10].map((it) => it * power).find((it) => it >= value);
  }

  // The ticks of an axis for `values`, and where a value lies on it, from 0 to 1.
  function scale(values, log) {
    const most = values.reduce((a, b) => Math.max(a, b), 0);
    if (log) {
      const least = values.reduce((a, b) => (b > 0 ? Math.min(a, b) : a), most || 1);
      const low = Math.floor(Math.log10(least));
      const high = Math.max(low + 1, Math.ceil(Math.log10(most || 1)));
      const ticks = Array.from({ length: high - low + 1 }, (_, at) => 10 ** (low + at));
      return { ticks, share: (value) => Math.max(0, (Math.log10(value) - low) / (high - low)) };
    }
    const step = round(Math.max(1, most / 4));
    const steps = Math.max(1, Math.ceil(most / step));
    const ticks = Array.from({ length: steps + 1 }, (_, at) => at * step);
    return { ticks, share: (value) => value / (step * steps) };
  }

  function timeline(parent, { from, until, bands = [], clock = seconds }) {
    const root = parent.appendChild(element("div", { class: "timeline" }));
    const [width, length] = [Math.max(320, root.clientWidth), Math.max(1, until - from)];
    const room = width - LEFT - RIGHT;
    const x = (time) => LEFT + (Math.min(Math.max(time - from, 0), length) / length) * room;
    const followers = [];
    root.addEventListener("pointermove", (event) => {
      const share = (event.clientX - root.getBoundingClientRect().left - LEFT) / room;
      const time = share >= 0 && share <= 1 ? from + share * length : null;
      followers.forEach((follow) => follow(time));
    });
    root.addEventListener("pointerleave", () => followers.forEach((follow) => follow(null)));

    // A titled chart with the bands, the time axis and the cursor.
    function frame(title, height, legend, content) {
      const svg = shape("svg", { width, height: height + AXIS, role: "img", "aria-label": title });
      for (const band of bands) {
        const span = x(band.until) - x(band.from);
        svg.append(shape("rect", { class: "band", x: x(band.from), width: span, height }));
      }
      const step = round((length * 90) / room);
      for (let time = Math.ceil(from / step) * step; time <= until; time += step) {
        const label = { x: x(time), y: height + 15, "text-anchor": "middle" };
        svg.append(shape("line", { class: "grid", x1: x(time), x2: x(time), y2: height }));
        svg.append(shape("text", label, clock(time)));
      }
      const cursor = shape("line", { class: "cursor", y2: height, visibility: "hidden" });
      followers.push((time) => {
        const [at, visibility] = [x(time ?? from), time == null ? "hidden" : "visible"];
        fill(cursor, { x1: at, x2: at, visibility }, []);
      });
      const caption = element("figcaption", {}, element("b", {}, title), legend);
      root.append(element("figure", {}, caption, fill(svg, {}, [content, cursor])));
    }

    // Periods and moments, each in the first lane that has room for it and its label.
    function spans(title, items) {
      const ends = [];
      const drawn = items.map(({ from: begin, until: end = begin, label = "", hint, tone }) => {
        const [left, size, letters] = [x(begin), Math.max(6, x(end) - x(begin)), label.length * 6.6];
        const isInside = letters + 12 < size;
        const isBefore = !isInside && left + size + letters + 6 > width;
        const first = isBefore ? left - letters - 6 : left;
        let lane = ends.findIndex((taken) => taken <= first);
        if (lane < 0) lane = ends.length;
        ends[lane] = left + size + (isInside || isBefore || !label ? 1 : letters + 12);
        const y = lane * LANE + 3;
        const text = isBefore
          ? { x: left - 6, "text-anchor": "end" }
          : { x: isInside ? left + 6 : left + size + 6 };
        return shape(
          "g",
          { class: `span ${tone}` },
          shape("title", {}, hint ?? label),
          shape("rect", { x: left, y, width: size, height: LANE - 6, rx: 3 }),
          shape("text", { ...text, y: y + 13 }, label),
        );
      });
      frame(title, Math.max(1, ends.length) * LANE, [], drawn);
    }

    // A null value leaves a gap. The legend shows each peak, or the value under the cursor.
    function lines(title, series, { unit = "", log = false } = {}) {
      const known = (it) => it.points.map(([, value]) => value).filter((value) => value != null);
      const { ticks, share } = scale(series.flatMap(known), log);
      const y = (value) => TOP + PLOT * (1 - share(value));
      const grid = ticks.flatMap((tick) => [
        shape("line", { class: "grid", x1: LEFT, x2: width - RIGHT, y1: y(tick), y2: y(tick) }),
        shape("text", { x: LEFT - 8, y: y(tick) + 4, "text-anchor": "end" }, number(tick)),
      ]);
      const all = series.map((it, at) => ({
        ...it,
        tone: it.tone ?? `colour-${at % COLOURS}`,
        peak: known(it).reduce((a, b) => Math.max(a, b), 0),
      }));
      const paths = all.map(({ points, tone }) => {
        const steps = points.map(([time, value], at) => {
          if (value == null) return "";
          const place = `${x(time).toFixed(1)} ${y(value).toFixed(1)}`;
          return points[at - 1]?.[1] == null ? `M${place}h0` : `L${place}`;
        });
        return shape("path", { class: `line ${tone}`, d: steps.join("") });
      });
      const named = all.length > COLOURS ? all.sort((a, b) => b.peak - a.peak) : all;
      const legend = named.slice(0, COLOURS).map(({ name, points, tone, peak }) => {
        const reading = element("output");
        const follow = (time) => {
          const nearer = (a, b) => (Math.abs(b[0] - time) < Math.abs(a[0] - time) ? b : a);
          const value = time == null ? peak : points.reduce(nearer, [Infinity, null])[1];
          const text = value == null ? "none" : number(value) + unit;
          reading.textContent = time == null ? `peak ${text}` : text;
        };
        follow(null);
        followers.push(follow);
        return element("span", { class: `key ${tone}` }, name, reading);
      });
      if (all.length > COLOURS) legend.push(element("span", {}, `and ${all.length - COLOURS} more`));
      frame(title, TOP + PLOT, legend, [...grid, ...paths]);
    }

    return { spans, lines };
  }

  return { timeline, element, number, seconds };
})();
