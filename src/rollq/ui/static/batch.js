// What one batch of a consumer held, in brief. The list below it has the items.

import { get, poll } from "./api.js";
import { button, h, refill } from "./dom.js";
import { count, plural, real, versionRange } from "./format.js";

function facts({ items, deleted, acknowledged, groups, tokens, versions, mean_reward, sources }) {
  return [
    acknowledged ? "acknowledged" : "not acknowledged yet",
    `${plural(items, "item")} in ${plural(groups, "group")}`,
    deleted && `${count(deleted)} deleted since, and left out here`,
    tokens && plural(tokens, "token"),
    tokens && versionRange(versions),
    mean_reward != null && `mean reward ${real(mean_reward)}`,
    ...sources.map(([source, number]) => `${count(number)} ${source}`),
  ].filter(Boolean);
}

/** `change` gives the attributes of a link to the list with other parameters. */
export function batchBanner(name, { consumer, reader, batch }, change, signal) {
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
  const badges = h("span.heading");
  const trouble = poll(2000, signal, async () => {
    const found = await get([name, "batch"], { consumer, reader, batch }, signal).catch(() => null);
    // If there is no such batch, the rows say why.
    refill(badges, found && facts(found).map((fact) => h("span.badge", fact)));
  });
  return h(
    "div.batch",
    h("strong.field", "Batch", h("input", number), `of ${consumer}`, reader && ` (reader ${reader})`),
    h("nav.switch", go("‹ Earlier batch", batch - 1), go("Later batch ›", Number(batch) + 1)),
    badges,
    trouble,
  );
}
