// Who reads a buffer and who writes it: consumers, readers, sources and slots. Each appears once it is in use.

import { get, link, poll } from "./api.js";
import { h, oneLine, refill } from "./dom.js";
import { count, duration, percent, sum } from "./format.js";
import { meter } from "./states.js";

/** A card with a table. The first column names a row, and one without a header is a meter. */
function panel(title, headers, rows) {
  const kind = (index) => (index === 0 ? "name" : headers[index] ? "number" : "wide");
  const row = (cells) =>
    h(
      "tr",
      cells.map((cell, index) => h(`td.${kind(index)}`, cell)),
    );
  const top = h(
    "tr",
    headers.map((text, index) => h(`th.${kind(index)}`, index ? text : h("h2", title))),
  );
  return rows.length > 0 && h("table", h("thead", top), h("tbody", rows.map(row)));
}

function consumers(name, all) {
  const row = ({ id, name: consumer, reader, active, next_batch, unacknowledged, waiting_for }) => {
    const [label, batch] = [consumer ?? id, next_batch - 1];
    const href = link([name], { consumer: label, reader, batch });
    return [
      oneLine(reader ? `${label} (${reader})` : label),
      h("span.faint", { title: waiting_for }, waiting_for ? "waiting" : active ? "active" : "gone"),
      count(unacknowledged),
      batch > 0 ? h("a", { href, "data-focus": href }, `batch ${batch}`) : "–",
    ];
  };
  return panel("Consumers", ["", "state", "open", "latest"], all.map(row));
}

function readers({ readers }) {
  const most = Math.max(...readers.map((one) => one.lag));
  const missed = readers.some((one) => one.missed);
  const row = (one) => [
    h(
      "span",
      { "data-odd": one.holds_retention, title: one.holds_retention && "Holds retention back" },
      one.name,
    ),
    meter(one.lag / most, "held"),
    count(one.lag),
    count(one.consumers),
    ...(missed ? [count(one.missed)] : []),
  ];
  return panel("Readers", ["", "", "lag", "consumers", "missed"].slice(0, 4 + missed), readers.map(row));
}

function sources({ sources, config }, change) {
  const [served, ready] = ["served", "ready"].map((key) => sum(sources.map((one) => one[key] ?? 0)));
  const label = (source) =>
    h("a", { ...change({ source }), "data-focus": `source ${source}` }, oneLine(source));
  if (!config.mix) {
    const row = (one) => [label(one.name), meter(one.ready / ready, "ready"), count(one.ready)];
    return panel("Sources", ["", "", "ready"], sources.map(row));
  }
  const row = (one) => {
    const share = served ? one.served / served : null;
    return [
      label(one.name),
      meter(share, "all", one.target),
      percent(share),
      percent(one.target),
      count(one.ready),
    ];
  };
  return panel("Sources", ["", "", "served", "target", "ready"], sources.map(row));
}

function slots({ slots, open_slots }) {
  const versions = [...Map.groupBy(slots, (one) => one.model_version)];
  const open = (some) => sum(some.map((one) => one.count));
  const most = Math.max(...versions.map(([, some]) => open(some)));
  const row = ([version, some]) => {
    const title = some.map((one) => `${count(one.count)} ${one.source ?? "open"}`).join(", ");
    const oldest = Math.max(...some.map((one) => one.oldest_seconds));
    return [
      `version ${version}`,
      meter(open(some) / most, "in_flight"),
      h("span", { title }, count(open(some))),
      duration(oldest),
    ];
  };
  const unlisted = open_slots > open(slots) ? [["others", null, count(open_slots - open(slots)), "–"]] : [];
  return panel("Open slots", ["", "", "open", "oldest"], [...versions.map(row), ...unlisted]);
}

/** `change` gives the attributes of a link to the list with other parameters. */
export function panelRow(name, currentStats, change, signal) {
  const cards = Array.from({ length: 4 }, () => h("section.card.panel"));
  let others = [];
  function show() {
    const stats = currentStats();
    const named = stats.consumer_stats.toSorted(
      (a, b) => !a.name - !b.name || (a.name ?? a.id).localeCompare(b.name ?? b.id),
    );
    const contents = [
      consumers(name, [...named, ...others]),
      readers(stats),
      sources(stats, change),
      slots(stats),
    ];
    // Slots come and go by the second, and the page should not jump with them.
    contents[3] ||= stats.config.pace && [h("h2", "Open slots"), h("p.faint", "None is open.")];
    cards.forEach((card, index) => refill(card, contents[index]));
  }
  const trouble = poll(3000, signal, async () => {
    others = currentStats().readers.length ? await get([name, "consumers"], {}, signal) : [];
  });
  return { content: [h("div.panels", cards), trouble], show };
}
