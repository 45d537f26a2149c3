// Figures as people read them. NaN and the infinities arrive as strings, since JSON has none.

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const PERCENT = new Intl.NumberFormat("en", { style: "percent", maximumFractionDigits: 1 });

export const count = (number) => (number == null ? "–" : WHOLE.format(number));
export const percent = (share) => (share == null ? "–" : PERCENT.format(share));
export const compact = (number) => (number == null ? "–" : COMPACT.format(number));
export const many = (noun) => noun + (/(ch|s)$/.test(noun) ? "es" : "s");
export const plural = (number, noun) => `${count(number)} ${number === 1 ? noun : many(noun)}`;
export const sum = (numbers) => numbers.reduce((total, one) => total + one, 0);
export const words = (name) => name.replaceAll("_", " ");

function digits(value, extra) {
  if (value == null) return "–";
  const number = Number(value);
  if (!Number.isFinite(number)) return String(number).replace("Infinity", "∞");
  const size = Math.abs(number);
  if (size >= 1e9 || (size > 0 && size < 1e-3)) return number.toExponential(1 + extra);
  return String(Number(number.toFixed(3 + extra)));
}

export const real = (value) => digits(value, 0);

/** Like `real`, with as many more digits as it takes to tell these values apart. */
export function apart(values) {
  // What differs only past twelve digits is the noise of arithmetic.
  const distinct = [...new Set(values.filter(Number.isFinite).map((one) => Number(one.toPrecision(12))))];
  let extra = 0;
  while (extra < 12 && new Set(distinct.map((one) => digits(one, extra))).size < distinct.length) extra++;
  return (value) => digits(value, extra);
}

export const signed = (value) => `${value > 0 ? "+" : ""}${real(value)}`;

/** A count that was scaled up from a sample, with no more digits than that supports. */
export const about = (number) => `about ${count(Number(number.toPrecision(2)))}`;

/** The lowest and the highest of sorted model versions. */
export const versionRange = (all) =>
  all.length > 1 ? `versions ${all[0]}–${all.at(-1)}` : `version ${all[0]}`;

export function bytes(number) {
  if (number == null) return "–";
  const power = Math.min(Math.floor(Math.log10(Math.max(number, 1)) / 3), 4);
  return `${Number((number / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export function duration(seconds) {
  const units = Object.entries({ days: 86400, h: 3600, min: 60 });
  const [unit, length] = units.find(([, length]) => seconds >= 2 * length) ?? ["s", 1];
  return `${Math.round(Math.max(seconds, 0) / length)} ${unit}`;
}

export const ago = (seconds) => (seconds == null ? "never" : `${duration(seconds)} ago`);

/** The time of day, or the date if that is not today. Unlike an age, it stays true on a page left open. */
export function moment(timestamp) {
  const date = new Date(timestamp * 1000);
  return date.toDateString() === new Date().toDateString()
    ? date.toLocaleTimeString()
    : date.toLocaleDateString();
}
