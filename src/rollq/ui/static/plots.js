// A line and a bar plot in SVG. Each column can be pointed at, and may be a link.

import { svg } from "./dom.js";
import { compact, sum } from "./format.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [420, 150, 40, 408, 8, 130];

function scale([low, high], [from, to]) {
  return (value) => from + ((value - low) / (high - low)) * (to - from);
}

function roundStep(span, most) {
  const power = 10 ** Math.floor(Math.log10(span / most));
  return [1, 2, 5, 10].map((step) => step * power).find((step) => span / step <= most);
}

function multiples(step, [low, high]) {
  const first = Math.ceil(low / step - 1e-9);
  const length = Math.min(Math.floor(high / step + 1e-9) - first + 1, 12);
  return Array.from({ length }, (_, index) => (first + index) * step);
}

/** Labels with as many digits as it takes to tell multiples of `step` apart. */
function digitsFor(step, [low, high]) {
  const power = (number) => Math.floor(Math.log10(number) + 1e-9);
  const digits = Math.min(Math.max(power(Math.max(-low, high, step)) - power(step) + 1, 1), 17);
  return (value) => String(Number(value.toPrecision(digits)));
}

/** Scales for both directions, and the axes that show them. The x values are whole numbers. */
function frame(xRange, [low, high], { yLabel, leastStep = 0, lastTick = Infinity }) {
  const step = Math.max(roundStep(high - low, 6), leastStep);
  const yRange = [Math.floor(low / step) * step, Math.ceil(high / step) * step];
  const label = yLabel ?? digitsFor(step, yRange);
  const left = Math.max(
    LEFT,
    8 + 6.5 * Math.max(...multiples(step, yRange).map((tick) => label(tick).length)),
  );
  const [x, y] = [scale(xRange, [left, RIGHT]), scale(yRange, [BOTTOM, TOP])];
  const xLabel = xRange[1] < 10_000 || xRange[1] > 100 * (xRange[1] - xRange[0]) ? String : compact;
  const xTicks = multiples(Math.max(roundStep(xRange[1] - xRange[0], 7), 1), xRange);
  const axes = [
    multiples(step, yRange).map((tick) => [
      svg("line.grid", { x1: left, x2: RIGHT, y1: y(tick), y2: y(tick) }),
      svg("text.y", { x: left - 6, y: y(tick) + 3.5, "text-anchor": "end" }, label(tick)),
    ]),
    xTicks
      .filter((tick) => tick <= lastTick)
      .map((tick) => svg("text", { x: x(tick), y: HEIGHT - 4, "text-anchor": "middle" }, xLabel(tick))),
  ];
  return { x, y, axes, precisely: digitsFor(step / 100, yRange) };
}

function column(from, to, { text, ...link }, show) {
  const events = { onpointerenter: () => show(text), onpointerleave: () => show(null) };
  const area = svg("rect.column", { x: from, width: to - from, y: TOP, height: BOTTOM - TOP });
  return svg("a", { ...link, tabindex: -1, "aria-label": text, ...events }, area);
}

const canvas = (...parts) => svg("svg.plot", { viewBox: `0 0 ${WIDTH} ${HEIGHT}` }, parts);

/** Each line's means, with a band of twice their standard error. `describe` gives a column's text and link. */
export function linePlot(lines, describe, show) {
  const all = lines.flatMap(({ source, points }) => points.map((point) => ({ source, ...point })));
  const columns = [...Map.groupBy(all, (point) => point.low).values()].sort(([a], [b]) => a.low - b.low);
  const edge = ({ mean, error }, sign) => mean + sign * 2 * (error < 1e300 ? error : 0);
  const low = Math.min(...all.map((point) => edge(point, -1)));
  const high = Math.max(...all.map((point) => edge(point, 1)));
  const margin = high - low > Math.abs(high) * 1e-9 ? 0 : Math.abs(high) / 2 || 1;
  const xRange = [columns[0][0].low - 0.5, columns.at(-1)[0].high + 0.5];
  const { x, y, axes, precisely } = frame(xRange, [low - margin, high + margin], {});
  const middle = (point) => x((point.low + point.high) / 2);
  function draw({ points, colour }) {
    // A point alone has no neighbour to reach to, so its band gets a width of its own.
    const reach = Math.min(30, (x(points[0].high + 0.5) - x(points[0].low - 0.5)) / 2);
    const offsets = points.length === 1 ? [-reach, reach] : [0];
    const trace = (sign) =>
      points.flatMap((point) => offsets.map((offset) => `${middle(point) + offset},${y(edge(point, sign))}`));
    const dot = (point) => svg("circle.dot", { cx: middle(point), cy: y(point.mean), r: 2.5 });
    return svg(
      "g",
      { "data-line": colour },
      svg("polygon.band", { points: [...trace(1), ...trace(-1).reverse()].join(" ") }),
      svg("polyline.line", { points: trace(0).join(" ") }),
      points.length <= 24 && points.map(dot),
    );
  }
  const area = (some) => column(x(some[0].low - 0.5), x(some[0].high + 0.5), describe(some, precisely), show);
  return canvas(axes, lines.map(draw), columns.map(area));
}

export const total = (bar) => sum(Object.values(bar.counts));

/** A histogram, stacked by the keys of each bar's `counts`. */
export function barPlot(bars, describe, show) {
  const [first, last] = [bars[0], bars.at(-1)];
  const width = first.high - first.low + 1;
  // With few bars, empty room to the right keeps each from becoming a slab.
  const xRange = [first.low - 0.5, first.low + Math.max(bars.length, 8) * width - 0.5];
  const options = { yLabel: compact, leastStep: 1, lastTick: last.tail ? last.low - 2 * width : Infinity };
  const { x, y, axes } = frame(xRange, [0, Math.max(...bars.map(total), 1)], options);
  const stack = (bar) => {
    const [from, to] = [x(bar.low - 0.5), x(bar.low + width - 0.5)];
    let base = 0;
    const pieces = Object.entries(bar.counts).map(([state, count]) => {
      const height = count && Math.max(y(0) - y(count), 1);
      base += height;
      const box = { x: from + 0.75, width: to - from - 1.5, y: BOTTOM - base, height, rx: 1 };
      return svg("rect.piece", { "data-state": state, ...box });
    });
    const label = { x: to + 10, y: HEIGHT - 4, "text-anchor": "end" };
    return [
      pieces,
      bar.tail && svg("text", label, `≥${compact(bar.low)}`),
      column(from, to, describe(bar), show),
    ];
  };
  return canvas(axes, bars.map(stack));
}
