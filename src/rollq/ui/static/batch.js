// What one batch of a consumer held, by source and by group. The list below it has the items.

import { get, link, poll } from "./api.js";
import { badgeList, button, columnTable, h, oneLine, refill } from "./dom.js";
import { count, plural, real, versionRange } from "./format.js";
import { figureColumns } from "./summaries.js";

function facts({ items, deleted, acknowledged, undone, group_count, tokens, versions, mean_reward }) {
  return [
    undone ? "undone" : acknowledged ? "acknowledged" : "not acknowledged yet",
    `${plural(items, "item")} in ${plural(group_count, "group")}`,
    deleted && `${count(deleted)} deleted since, and left out here`,
    tokens && plural(tokens, "token"),
    tokens && versionRange(versions),
    mean_reward != null && `mean reward ${real(mean_reward)}`,
  ];
}

function bySource({ sources }, change) {
  const label = ({ source }) => (source ? h("a", change({ source }), oneLine(source)) : "–");
  const columns = [
    ["Source", "name", label],
    sources.some((one) => one.before != null) && ["Reward just before", "number", (one) => real(one.before)],
    ["Groups", "number", (one) => count(one.groups)],
  ];
  return h("div.by-source", columnTable([...columns, ...figureColumns(sources)], sources));
}

function byGroup(name, { groups, group_count, sources }, search) {
  const label = ({ group, task_id }) =>
    h("a", { href: link([name, "groups", group], search) }, oneLine(task_id || `#${group}`));
  const columns = [
    ["Group", "name", label],
    sources.some((one) => one.source) && ["Source", "name", (one) => oneLine(one.source)],
    ["Version", "number", (one) => versionRange(one.versions).split(" ")[1]],
    ...figureColumns(groups, sources),
  ];
  const cut = group_count > groups.length && ` These are ${count(groups.length)} of ${count(group_count)}.`;
  return [
    h(
      "div.by-group",
      columnTable(columns, groups, (one) => ({ "data-stands-out": one.odd.length > 0 })),
    ),
    h(
      "p.faint",
      "The groups that are least usual for their source, by the batches just before, come first.",
      cut,
    ),
  ];
}

/** `change` gives the attributes of a link to the list with other parameters. */
export function batchBanner(name, search, change, signal) {
  const { consumer, reader, batch } = search;
  const go = (label, to) =>
    to >= 1 ? button(label, change({ batch: to }).href, change({ batch: to })) : button(label);
  const onchange = (event) =>
    event.target.value >= 1 && (location.hash = change({ batch: event.target.value }).href);
  const number = {
    type: "number",
    min: 1,
    value: batch,
    "aria-label": "Batch",
    "data-focus": "batch",
    onchange,
  };
  const [badges, tables] = [h("span.heading"), h("div.breakdown")];
  const trouble = poll(2000, signal, async () => {
    const found = await get([name, "batch"], { consumer, reader, batch }, signal).catch(() => null);
    // If there is no such batch, the rows say why.
    refill(badges, found && badgeList(facts(found)));
    refill(tables, found?.tokens > 0 && [bySource(found, change), byGroup(name, found, search)]);
  });
  return h(
    "div.batch",
    h("strong.field", "Batch", h("input", number), `of ${consumer}`, reader && ` (reader ${reader})`),
    h("nav.switch", go("‹ Earlier batch", batch - 1), go("Later batch ›", Number(batch) + 1)),
    badges,
    tables,
    trouble,
  );
}
