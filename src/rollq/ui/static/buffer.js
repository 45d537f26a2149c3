// One buffer: its states and rates, its charts, and its items.

import { get, link, poll } from "./api.js";
import { chartRow } from "./charts.js";
import { fill, h, refill } from "./dom.js";
import { ago, bytes, compact, count, moment } from "./format.js";
import { itemList } from "./list.js";
import { STATES, badges, figure, noteList, stateBar, stateLabel } from "./states.js";

function figures({ stats, rates }) {
  return [
    figure("written/s", compact(rates?.written)),
    figure("served/s", compact(rates?.served)),
    figure("stored", bytes(stats.bytes)),
    figure("last write", ago(stats.seconds_since_write)),
    stats.config.kind === "experience" && figure("model version", count(stats.newest_model_version)),
    figure("writers", count(stats.writers)),
    figure("consumers", count(stats.consumers)),
  ];
}

function setAside(messages) {
  const row = ({ at, write_id, size, reason }) =>
    h("tr", h("td", moment(at)), h("td.wrap", write_id ?? "–"), h("td", bytes(size)), h("td.wrap", reason));
  const headers = ["Set aside", "Write id", "Size", "Reason"].map((label) => h("th", label));
  return messages.length > 0 && h("div.card.set-aside", h("table", h("tr", headers), messages.map(row)));
}

export function bufferPage(name, signal) {
  const [heading, flow, bar, notes] = ["div.heading", "div.figures", "div", "div.notes"].map((one) => h(one));
  const tiles = Object.keys(STATES).map((state) => [state, h("a.tile", { href: link([name], { state }) })]);
  const summary = h(
    "section.card",
    h(
      "div.tiles",
      tiles.map(([, tile]) => tile),
    ),
    bar,
  );
  const body = h("div.stack");
  let list, stats, asked;

  const trouble = poll(1000, signal, async () => {
    const buffer = await get([name], {}, signal);
    const kindChanged = stats?.config.kind !== buffer.stats.config.kind;
    stats = buffer.stats;
    refill(heading, h("h1", name), badges(stats));
    refill(flow, figures(buffer));
    refill(bar, stateBar(stats));
    refill(notes, noteList(buffer.notes), setAside(buffer.set_aside));
    for (const [state, tile] of tiles) {
      refill(tile, stateLabel(state), h("strong", { "data-zero": !stats[state] }, count(stats[state])));
    }
    if (kindChanged) {
      list = itemList(name, () => stats);
      fill(
        body,
        notes,
        summary,
        chartRow(name, () => stats, signal),
        list.content,
      );
      list.update(...asked);
    }
    list.notice();
  });

  return {
    content: [trouble, h("div.title", heading, flow), body],
    update(...parameters) {
      asked = parameters;
      list?.update(...asked);
    },
  };
}
