// The row of charts. They follow the list's filters, load beside it, and again every few seconds.

import { get, poll, scanningText } from "./api.js";
import { empty, fill, h, oneLine } from "./dom.js";
import { searchOf } from "./filters.js";
import { about, count, plural, sum, words } from "./format.js";
import { barPlot, linePlot, total } from "./plots.js";
import { stateLabel } from "./states.js";

// There are this many colours.
const LINES = 8;

const range = ({ low, high }) => (low === high ? count(low) : `${count(low)}–${count(high)}`);
const isSampled = (data) => data.sampled < data.total;
const estimate = (data, number) => (isSampled(data) ? about(number) : count(number));

function basis(data, noun) {
  if (!data.total) return "";
  return isSampled(data)
    ? `Sampled: ${count(data.sampled)} of ${plural(data.total, noun)}`
    : plural(data.total, noun);
}

const versions = (low, high) => ({ model_version_min: low, model_version_max: high });

/** `draw` returns the plot and its caption. Pointing at a column puts its figures in the caption's place. */
function chart(title, draw) {
  const [legend, body, caption] = [
    h("span.legend"),
    h("div.drawing", { "aria-busy": "true" }),
    h("figcaption"),
  ];
  const progress = h("span.scanning");
  let shown;
  return {
    content: h("figure.card.chart", h("div.heading", h("h2", title), progress, legend), body, caption),
    scanning: (share) => fill(progress, scanningText(share)),
    /** Until there is a new answer, what is drawn is that of other filters. */
    outdate() {
      shown = null;
      body.setAttribute("aria-busy", "true");
    },
    fail(error) {
      fill(progress);
      if (shown) return;
      body.removeAttribute("aria-busy");
      [legend, caption].forEach((one) => fill(one));
      fill(body, empty("No chart", error.message));
    },
    show(data) {
      fill(progress);
      if (shown === (shown = JSON.stringify(data))) return;
      const drawn = draw(data, (text) => fill(caption, text ? h("strong", text) : drawn.caption));
      body.removeAttribute("aria-busy");
      fill(body, drawn.plot);
      fill(legend, drawn.legend);
      fill(caption, drawn.caption);
    },
  };
}

/** The lines that can be drawn. Of many sources, those are the largest. */
function drawable(lines) {
  const size = ({ points }) => sum(points.map((point) => point.count));
  const finite = lines
    .map(({ source, points }) => ({ source, points: points.filter(({ mean }) => Math.abs(mean) < 1e300) }))
    .filter(size);
  const largest = finite.toSorted((a, b) => size(b) - size(a)).slice(0, LINES);
  return [finite.filter((line) => largest.includes(line)), finite.length - largest.length];
}

/** `change` gives the attributes of a link to the list with other parameters. */
export function rewardChart(change, caption) {
  // A source keeps its colour when a filter leaves the others out.
  let colours = [];
  return chart("Reward by model version", (data, show) => {
    const [lines, others] = drawable(data.reward);
    const sources = lines.map((line) => line.source);
    colours = [...new Set([...colours, ...sources])];
    if (colours.length > LINES) colours = sources;
    for (const line of lines) line.colour = colours.indexOf(line.source);
    const noun = isSampled(data) ? "sampled run" : "run";
    function describe(points, write) {
      const figure = (point) =>
        `${lines.length > 1 ? point.source || "no source" : "mean"} ${write(point.mean)} of ${plural(point.count, noun)}`;
      const text = `Version ${range(points[0])}: ${points.map(figure).join(", ")}`;
      return { text, ...change(versions(points[0].low, points[0].high)) };
    }
    const key = ({ source, colour }) =>
      h("a.key", { "data-line": colour, ...(source && change({ source })) }, oneLine(source || "no source"));
    return {
      plot: lines.length ? linePlot(lines, describe, show) : empty("No rewards"),
      legend: [
        lines.some((line) => line.source) && lines.map(key),
        others > 0 && `${count(others)} more not drawn`,
        lines.length === 1 && "± 2 s.e.",
      ],
      caption: caption(data),
    };
  });
}

function rewardCaption(data) {
  const unrewarded = data.unrewarded && ` · ${count(data.unrewarded)} without a finite reward`;
  return basis(data, "experience") + (unrewarded || "");
}

function distribution(title, field, unit, noun) {
  return chart(title, (data, show) => {
    const describe = (bar) => ({
      text: `${range(bar)} ${unit}: ${estimate(data, total(bar))} ${noun}${total(bar) === 1 ? "" : "s"}`,
    });
    return {
      plot: data[field].length ? barPlot(data[field], describe, show) : empty(`No ${noun}s`),
      legend: unit,
      caption: basis(data, noun),
    };
  });
}

function stalenessChart(change) {
  return chart("Staleness", (data, show) => {
    const bars = data.staleness;
    const describe = (bar) => {
      const present = Object.entries(bar.counts).filter(([, number]) => number);
      const counts = present.map(([state, number]) => `${count(number)} ${words(state)}`).join(", ");
      return {
        text: `${range(bar)} behind: ${counts || "none"}`,
        ...change(versions(data.newest - bar.high, data.newest - bar.low)),
      };
    };
    if (!bars.length) return { plot: empty("None is left to read") };
    return {
      plot: barPlot(bars, describe, show),
      legend: Object.keys(bars[0].counts).map((state) => stateLabel(state)),
      caption: [
        `${basis(data, "unconsumed item")}, by versions behind ${count(data.newest)}`,
        "stale" in bars[0].counts && ". Read by groups, a group is as stale as its oldest member",
      ],
    };
  });
}

/** Keep `charts` showing the answers of one route. */
function follow(steps, filters, charts, signal) {
  let unrewarded = null;
  const show = (data) => charts.forEach((one) => one.show(data));
  async function step() {
    const data = await get(steps, filters, signal, (share) => charts.forEach((one) => one.scanning(share)));
    if (!isSampled(data) || !data.unrewarded) return show(data);
    // These are counted in full, which the charts need not wait for.
    show({ ...data, unrewarded });
    unrewarded = await get([steps[0], "unrewarded"], filters, signal);
    show({ ...data, unrewarded });
  }
  charts.forEach((one) => one.outdate());
  // A late reward changes no count, so even a buffer that looks idle is asked again.
  return poll(5000, signal, () =>
    step().catch((error) => signal.aborted || charts.forEach((one) => one.fail(error))),
  );
}

export function chartRow(name, kind, change, alive) {
  const routes =
    kind === "task"
      ? {
          charts: [
            distribution("Size", "size", "bytes", "task"),
            distribution("Times served", "uses", "uses", "task"),
          ],
        }
      : {
          charts: [
            rewardChart(change, rewardCaption),
            distribution("Length", "tokens", "tokens", "experience"),
          ],
          staleness: [stalenessChart(change)],
        };
  const polls = h("div", { hidden: true });
  let followed, following;
  function update(parameters) {
    // The order changes no figure, but it is in the links.
    const search = searchOf(parameters);
    if (followed === (followed = JSON.stringify(search))) return;
    following?.abort();
    following = new AbortController();
    const signal = AbortSignal.any([alive, following.signal]);
    fill(
      polls,
      Object.entries(routes).map(([route, charts]) => follow([name, route], search, charts, signal)),
    );
  }
  const figures = Object.values(routes).flatMap((charts) => charts.map((one) => one.content));
  return { content: [h("div.charts", figures), polls], update };
}
