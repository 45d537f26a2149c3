// The row of charts. They load beside the rest of the page, and again when the buffer has changed.

import { get, link, poll } from "./api.js";
import { empty, fill, h } from "./dom.js";
import { count, plural, real, words } from "./format.js";
import { barPlot, linePlot, total } from "./plots.js";
import { STATES, stateLabel } from "./states.js";

const range = ({ low, high }) => (low === high ? count(low) : `${count(low)}–${count(high)}`);
const isSampled = (data) => data.sampled < data.total;

function basis(data, noun) {
  if (!data.total) return "";
  return isSampled(data)
    ? `Sampled: ${count(data.sampled)} of ${plural(data.total, noun)}`
    : plural(data.total, noun);
}

function versions(name, low, high) {
  return link([name], { model_version_min: low, model_version_max: high });
}

/** `draw` returns the plot and its caption. Pointing at a column puts its figures in the caption's place. */
function chart(title, draw) {
  const [legend, body, caption] = [
    h("span.legend"),
    h("div.drawing", { "aria-busy": "true" }),
    h("figcaption"),
  ];
  return {
    content: h("figure.card.chart", h("div.heading", h("h2", title), legend), body, caption),
    show(data) {
      const drawn = draw(data, (text) => fill(caption, text ? h("strong", text) : drawn.caption));
      body.removeAttribute("aria-busy");
      fill(body, drawn.plot);
      fill(legend, drawn.legend);
      fill(caption, drawn.caption);
    },
  };
}

function rewardChart(name) {
  return chart("Reward by model version", (data, show) => {
    const points = data.reward.filter((point) => Math.abs(point.mean) < 1e300);
    const describe = (point) => ({
      text: `Version ${range(point)}: mean ${real(point.mean)} of ${plural(point.count, "reward")}`,
      href: versions(name, point.low, point.high),
    });
    const unrewarded = data.unrewarded ? ` · ${count(data.unrewarded)} without a finite reward` : "";
    return {
      plot: points.length ? linePlot(points, describe, show) : empty("No rewards"),
      legend: points.length > 0 && "mean ± 2 s.e.",
      caption: basis(data, "experience") + unrewarded,
    };
  });
}

function distribution(title, field, unit, noun) {
  return chart(title, (data, show) => {
    const describe = (bar) => ({
      text: `${range(bar)} ${unit}: ${isSampled(data) ? "about " : ""}${plural(total(bar), noun)}`,
    });
    return {
      plot: data[field].length ? barPlot(data[field], describe, show) : empty("Nothing stored"),
      legend: unit,
      caption: basis(data, noun),
    };
  });
}

function stalenessChart(name) {
  return chart("Staleness", (data, show) => {
    const bars = data.staleness;
    const describe = (bar) => {
      const present = Object.entries(bar.counts).filter(([, number]) => number);
      const counts = present.map(([state, number]) => `${count(number)} ${words(state)}`).join(", ");
      return {
        text: `${range(bar)} behind: ${isSampled(data) ? "about " : ""}${counts || "none"}`,
        href: versions(name, data.newest - bar.high, data.newest - bar.low),
      };
    };
    if (!bars.length) return { plot: empty("Nothing is left to read") };
    return {
      plot: barPlot(bars, describe, show),
      legend: Object.keys(bars[0].counts).map((state) => stateLabel(state)),
      caption: `${basis(data, "unconsumed item")}, by versions behind ${count(data.newest)}`,
    };
  });
}

export function chartRow(name, currentStats, signal) {
  const sources =
    currentStats().config.kind === "task"
      ? {
          charts: [
            distribution("Size", "size", "bytes", "task"),
            distribution("Times served", "uses", "uses", "task"),
          ],
        }
      : {
          charts: [rewardChart(name), distribution("Length", "tokens", "tokens", "experience")],
          staleness: [stalenessChart(name)],
        };
  const troubles = Object.entries(sources).map(([source, charts]) => {
    let drawn;
    return poll(5000, signal, async () => {
      const stats = currentStats();
      const counters = ["written", "deleted", "served", ...Object.keys(STATES)]
        .map((key) => stats[key])
        .join();
      if (counters === drawn) return;
      const data = await get([name, source], {}, signal);
      charts.forEach((one) => one.show(data));
      drawn = counters;
    });
  });
  return [
    h(
      "div.charts",
      Object.values(sources)
        .flat()
        .map((one) => one.content),
    ),
    troubles,
  ];
}
