// The row of charts. They load beside the rest of the page, and again every few seconds.

import { get, link, poll, scanningText } from "./api.js";
import { empty, fill, h } from "./dom.js";
import { about, count, plural, words } from "./format.js";
import { barPlot, linePlot, total } from "./plots.js";
import { stateLabel } from "./states.js";

const range = ({ low, high }) => (low === high ? count(low) : `${count(low)}–${count(high)}`);
const isSampled = (data) => data.sampled < data.total;
const estimate = (data, number) => (isSampled(data) ? about(number) : count(number));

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
  const progress = h("span.scanning");
  let shown;
  return {
    content: h("figure.card.chart", h("div.heading", h("h2", title), progress, legend), body, caption),
    scanning: (share) => fill(progress, scanningText(share)),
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

function rewardChart(name) {
  return chart("Reward by model version", (data, show) => {
    const points = data.reward.filter((point) => Math.abs(point.mean) < 1e300);
    const noun = isSampled(data) ? "sampled reward" : "reward";
    const describe = (point, mean) => ({
      text: `Version ${range(point)}: mean ${mean} of ${plural(point.count, noun)}`,
      href: versions(name, point.low, point.high),
    });
    const unrewarded = data.unrewarded ? ` · ${estimate(data, data.unrewarded)} without a finite reward` : "";
    return {
      plot: points.length ? linePlot(points, describe, show) : empty("No rewards"),
      legend: points.length > 0 && "per experience, ± 2 s.e.",
      caption: basis(data, "experience") + unrewarded,
    };
  });
}

function distribution(title, field, unit, noun) {
  return chart(title, (data, show) => {
    const describe = (bar) => ({
      text: `${range(bar)} ${unit}: ${estimate(data, total(bar))} ${noun}${total(bar) === 1 ? "" : "s"}`,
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
        text: `${range(bar)} behind: ${counts || "none"}`,
        href: versions(name, data.newest - bar.high, data.newest - bar.low),
      };
    };
    if (!bars.length) return { plot: empty("Nothing is left to read") };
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

export function chartRow(name, kind, signal) {
  const sources =
    kind === "task"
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
  // A late reward changes no count, so even a buffer that looks idle is asked again.
  const troubles = Object.entries(sources).map(([source, charts]) =>
    poll(5000, signal, async () => {
      const data = await get([name, source], {}, signal, (share) =>
        charts.forEach((one) => one.scanning(share)),
      );
      charts.forEach((one) => one.show(data));
    }),
  );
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
