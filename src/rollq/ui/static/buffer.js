// One buffer: its states and rates, who reads and writes it, its charts, and its items.

import { get, poll } from "./api.js";
import { chartRow } from "./charts.js";
import { fill, h, refill } from "./dom.js";
import { ago, bytes, compact, count, moment } from "./format.js";
import { experimentSwitch } from "./history.js";
import { itemList } from "./list.js";
import { panelRow } from "./panels.js";
import { STATES, badges, figure, noteList, stateBar, stateLabel, wasted } from "./states.js";

function figures({ stats, rates }) {
  return [
    figure("written/s", compact(rates?.written)),
    figure("served/s", compact(rates?.served)),
    wasted(stats),
    figure("stored", bytes(stats.bytes)),
    stats.deleted > 0 &&
      figure("deleted", count(stats.deleted), "By retention. The states below still count them"),
    figure("last write", ago(stats.seconds_since_write)),
    stats.config.kind === "experience" && figure("model version", count(stats.newest_model_version)),
    stats.trainer_version != null && figure("trainer at", count(stats.trainer_version)),
    stats.explorers > 0
      ? figure("explorers", count(stats.explorers))
      : figure("writers", count(stats.writers)),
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
  const tiles = h("div.tiles");
  const summary = h("section.card", tiles, bar);
  const body = h("div.stack");
  let list, panels, charts, stats, asked, incarnation;

  /** A buffer that was deleted and declared again has nothing in common with the old one but its name. */
  function startAfresh() {
    incarnation?.abort();
    fill(tiles);
    incarnation = new AbortController();
    const alive = AbortSignal.any([signal, incarnation.signal]);
    list = itemList(name, () => stats, alive);
    panels = panelRow(name, () => stats, list.change, alive);
    charts = chartRow(name, stats.config.kind, list.change, alive);
    fill(body, notes, summary, panels.content, charts.content, list.content);
    showAsked();
  }

  /** The links of tiles and panels narrow what the list shows, so they change with it. */
  function showLinks() {
    const tile = (state) =>
      h(
        "a.tile",
        { ...list.change({ state }), "data-focus": state },
        stateLabel(state),
        h("strong", { "data-zero": !stats[state] }, count(stats[state])),
      );
    refill(tiles, Object.keys(STATES).map(tile));
    panels.show();
  }

  function showAsked() {
    list.update(...asked);
    charts.update(...asked);
    showLinks();
  }

  const trouble = poll(1000, signal, async () => {
    const buffer = await get([name], {}, signal);
    const isNew = stats?.id !== buffer.stats.id || stats.config.kind !== buffer.stats.config.kind;
    stats = buffer.stats;
    refill(heading, h("h1", name), stats.experiment && experimentSwitch(name, "Experiences"), badges(stats));
    refill(flow, figures(buffer));
    refill(bar, stateBar(stats));
    refill(notes, noteList(buffer.notes), setAside(buffer.set_aside));
    if (isNew) startAfresh();
    else showLinks();
  });

  return {
    content: [trouble, h("div.title", heading, flow), body],
    update(...parameters) {
      asked = parameters;
      if (list) showAsked();
    },
  };
}
