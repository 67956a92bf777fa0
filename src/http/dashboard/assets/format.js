// Numbers and times, for people.

const formatter = (options) => new Intl.NumberFormat("en", options).format;

export const count = formatter({ maximumFractionDigits: 0 });
export const short = formatter({ notation: "compact", maximumSignificantDigits: 3 });
const rough = formatter({ maximumSignificantDigits: 3 });

export const figure = (value) => (Math.abs(value) >= 100 ? count(value) : rough(value));
export const percent = (share) => `${Math.round(share * 100)} %`;
export const words = (name) => name.replaceAll("_", " ");
export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const plural = (n, one, many = `${one}s`) => `${count(n)} ${n === 1 ? one : many}`;
export const sum = (values) => values.reduce((a, b) => a + b, 0);

export function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, size)) / 10));
  return `${figure(size / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function duration(millis) {
  const seconds = Math.floor(millis / 1000);
  const [minutes, hours] = [Math.floor(seconds / 60), Math.floor(seconds / 3600)];
  if (millis < 1000) return `${figure(Math.max(0, millis))} ms`;
  if (minutes < 1) return `${+(millis / 1000).toFixed(seconds < 10 ? 2 : 0)} s`;
  if (hours < 1) return `${minutes} min`;
  if (hours < 48) return `${hours} h ${minutes % 60} min`;
  return `${Math.floor(hours / 24)} days`;
}

export function ago(time) {
  const seconds = Math.round((Date.now() - time) / 1000);
  return seconds < 2 ? "just now" : `${duration(seconds * 1000)} ago`;
}

const dater = (options) => {
  const { format } = new Intl.DateTimeFormat("en-GB", options);
  // A timer may be set further ahead than a date can say.
  return (time) => (Number.isNaN(new Date(time).getTime()) ? "never" : format(time));
};
export const minute = dater({ timeStyle: "short" });
export const second = dater({ timeStyle: "medium" });
export const day = dater({ day: "numeric", month: "short" });
export const date = dater({ dateStyle: "medium" });
export const moment = dater({ dateStyle: "medium", timeStyle: "medium" });

// The ticks of a time axis: at least `apart`, and on the local clock's round times.
export function clockTimes(from, until, apart) {
  const steps = [10, 15, 30, 60, 120, 180, 300, 600, 3600, 21600, 86400].map((it) => it * 1000);
  const step = steps.find((it) => it >= apart) ?? Math.ceil(apart / steps.at(-1)) * steps.at(-1);
  const offset = new Date(until).getTimezoneOffset() * 60_000;
  const times = [];
  for (let at = Math.ceil((from - offset) / step) * step + offset; at <= until; at += step) {
    times.push(at);
  }
  return times;
}
