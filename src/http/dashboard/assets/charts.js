// Charts over time, in SVG, without dependencies. All text becomes text nodes. The simulator's
// report embeds this file too, so it must stand alone.
//
//   const charts = timeline(parent, { from, until, bands });   // milliseconds
//   charts.spans(title, [{ from, until, label, tone }]);
//   charts.lines(title, [{ name, points: [[time, value or null]], tone }], { unit, log });
//
// A timeline's charts share one axis and one cursor. To show new data, make it anew.
const [LEFT, RIGHT, TOP, PLOT, AXIS, LANE] = [46, 14, 8, 104, 22, 24];
// More series than colours cannot be told apart, so only the highest are named.
const COLOURS = 8;
// The room that a label of the time axis needs.
const LABEL = 90;

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child != null));
  return node;
}
export const element = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);
const shape = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const number = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });
export const seconds = (millis) => `${+(millis / 1000).toFixed(2)} s`;

// The least of 1, 2 and 5 times a power of ten that reaches `value`.
function round(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 5, 10].map((it) => it * power).find((it) => it >= value);
}

// The ticks of an axis for `values`, and where a value lies on it, from 0 to 1.
function scale(values, log, whole) {
  const most = values.reduce((a, b) => Math.max(a, b), 0);
  if (log) {
    const least = values.reduce((a, b) => (b > 0 ? Math.min(a, b) : a), most || 1);
    const low = Math.floor(Math.log10(least));
    const high = Math.max(low + 1, Math.ceil(Math.log10(most || 1)));
    const ticks = Array.from({ length: high - low + 1 }, (_, at) => 10 ** (low + at));
    return { ticks, share: (value) => Math.max(0, (Math.log10(value) - low) / (high - low)) };
  }
  const step = round(whole || most === 0 ? Math.max(1, most / 4) : most / 4);
  const steps = Math.max(1, Math.ceil(most / step));
  const ticks = Array.from({ length: steps + 1 }, (_, at) => at * step);
  return { ticks, share: (value) => value / (step * steps) };
}

// Round times from `from` to `until`, at least `apart`.
function evenTimes(from, until, apart) {
  const step = round(apart);
  const first = Math.ceil(from / step);
  return Array.from(
    { length: Math.floor(until / step) - first + 1 },
    (_, at) => (first + at) * step,
  );
}

// `pointer` keeps the cursor's place from one drawing to the next. A style sheet may set the charts
// side by side, as long as they are equally wide.
export function timeline(parent, options) {
  const { from, until, bands = [], clock = seconds, times = evenTimes, pointer = {} } = options;
  const { plot = PLOT } = options;
  const root = parent.appendChild(element("div", { class: "timeline" }));
  const gauge = root.appendChild(element("figure", {}, element("div")));
  const [width, length] = [Math.max(240, gauge.firstChild.clientWidth), Math.max(1, until - from)];
  gauge.remove();
  const room = width - LEFT - RIGHT;
  const x = (time) => LEFT + (Math.min(Math.max(time - from, 0), length) / length) * room;
  const followers = [];
  const pointed = () => (pointer.share == null ? null : from + pointer.share * length);
  function point(share) {
    pointer.share = share >= 0 && share <= 1 ? share : null;
    followers.forEach((follow) => follow(pointed()));
  }
  function follow(follower) {
    followers.push(follower);
    follower(pointed());
  }

  // A titled chart with the bands, the time axis and the cursor.
  function frame(title, height, legend, content) {
    const svg = shape("svg", { width, height: height + AXIS, role: "img", "aria-label": title });
    svg.onpointermove = ({ clientX }) =>
      point((clientX - svg.getBoundingClientRect().left - LEFT) / room);
    svg.onpointerleave = () => point(NaN);
    for (const band of bands) {
      const span = x(band.until) - x(band.from);
      svg.append(shape("rect", { class: "band", x: x(band.from), width: span, height }));
    }
    for (const time of times(from, until, (length * LABEL) / room)) {
      const label = { x: x(time), y: height + 15, "text-anchor": "middle" };
      svg.append(shape("line", { class: "grid", x1: x(time), x2: x(time), y2: height }));
      svg.append(shape("text", label, clock(time)));
    }
    const cursor = shape("line", { class: "cursor", y2: height, visibility: "hidden" });
    follow((time) => {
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

  // A null value leaves a gap. A point may go on with the ends of its interval: [time, value, low,
  // high]. The legend shows the value under the cursor, or else the peak or, if `latest`, the value
  // at the end. The axis reaches at least `reach`, and steps by fractions unless `whole`.
  function lines(title, series, options = {}) {
    const { unit = "", log = false, latest = false, reach = 0, whole = true } = options;
    const { format = (value) => number(value) + unit, tick = number } = options;
    const known = (it) => it.points.map(([, value]) => value).filter((value) => value != null);
    const highs = series.flatMap((it) => it.points.map((point) => point[3] ?? 0));
    const { ticks, share } = scale([...series.flatMap(known), ...highs, reach], log, whole);
    const y = (value) => TOP + plot * (1 - share(value));
    const place = (time, value) => `${x(time).toFixed(1)} ${y(value).toFixed(1)}`;
    const grid = ticks.flatMap((value) => [
      shape("line", { class: "grid", x1: LEFT, x2: width - RIGHT, y1: y(value), y2: y(value) }),
      shape("text", { x: LEFT - 8, y: y(value) + 4, "text-anchor": "end" }, tick(value)),
    ]);
    const all = series.map((it, at) => ({
      ...it,
      tone: it.tone ?? `colour-${at % COLOURS}`,
      peak: known(it).reduce((a, b) => Math.max(a, b), 0),
    }));
    const intervals = all.map(({ points, tone }) => {
      const wide = points.filter((point) => point[3] != null);
      const edge = (end) => wide.map((point) => place(point[0], point[end]));
      const d = `M${[...edge(3), ...edge(2).reverse()].join("L")}z`;
      return wide.length > 1 ? shape("path", { class: `interval ${tone}`, d }) : null;
    });
    const paths = all.map(({ points, tone }) => {
      const steps = points.map(([time, value], at) => {
        if (value == null) return "";
        return points[at - 1]?.[1] == null ? `M${place(time, value)}h0` : `L${place(time, value)}`;
      });
      return shape("path", { class: `line ${tone}`, d: steps.join("") });
    });
    const named = all.length > COLOURS ? all.sort((a, b) => b.peak - a.peak) : all;
    const legend = named.slice(0, COLOURS).map(({ name, points, tone, peak }) => {
      // A reading is no news, which is what an `output` would be to a screen reader.
      const reading = element("output", { "aria-live": "off" });
      const valueAt = (time) => {
        const nearer = (a, b) => (Math.abs(b[0] - time) < Math.abs(a[0] - time) ? b : a);
        const [then, value] = points.reduce(nearer, [Infinity, null]);
        const gap = (points.at(-1)?.[0] - points[0]?.[0]) / (points.length - 1) || 0;
        return Math.abs(then - time) <= Math.max(3 * gap, length / 100) ? value : null;
      };
      follow((time) => {
        const isPeak = time == null && !latest;
        const value = isPeak ? peak : valueAt(time ?? until);
        reading.textContent = value == null ? "none" : (isPeak ? "peak " : "") + format(value);
      });
      return element(
        "span",
        { class: `key ${tone}`, title: name },
        element("span", {}, name),
        reading,
      );
    });
    if (all.length > COLOURS) legend.push(element("span", {}, `and ${all.length - COLOURS} more`));
    frame(title, TOP + plot, legend, [...grid, ...intervals, ...paths]);
  }

  return { spans, lines };
}
