// The table of a page of items.

import { link } from "./api.js";
import { h, marked, oneLine } from "./dom.js";
import { apart, bytes, count, moment, real } from "./format.js";
import { reward, stateLabel } from "./states.js";

/** Each column's header, class and cell, and what it sorts by. */
function columns(name, kind, search, items) {
  const write = apart(items.map((item) => item.reward));
  const position = (item) =>
    h(
      "a",
      { href: link([name, "items", item.position], search), "data-focus": item.position },
      item.position,
    );
  const group = (item) =>
    h(
      "a",
      {
        href: link([name, "groups", item.group], search),
        title: "Open its group",
        "data-focus": `of ${item.position}`,
      },
      oneLine(item.task_id || `#${item.group}`),
    );
  const middle =
    kind === "task"
      ? [
          ["Priority", "number", (item) => real(item.priority)],
          ["Size", "number", (item) => bytes(item.size)],
        ]
      : [
          ["Task", "task", group],
          ["Version", "number", (item) => item.model_version, "model_version"],
          ["Reward", "number", (item) => reward(item.reward, write), "reward"],
          ["Tokens", "number", (item) => count(item.tokens), "tokens"],
        ];
  return [
    ["Position", "number", position],
    ["State", "plain", (item) => stateLabel(item.state, item.drop_reason)],
    ...(items.some((item) => item.source) ? [["Source", "source", (item) => oneLine(item.source)]] : []),
    ...middle,
    ["Uses", "number", (item) => count(item.uses)],
    [kind === "task" ? "Task" : "Text", "preview", (item) => oneLine(marked(item.preview, search.contains))],
    ["Written", "number", (item) => h("span.faint", moment(item.written_at))],
  ];
}

/** A click sorts from the highest, a second from the lowest, and a third goes back to the newest. */
function header([label, style, , field], sort, change) {
  if (!field) return h(`th.${style}`, label);
  const turns = [`-${field}`, field, null];
  const turn = turns.indexOf(sort);
  const anchor = h("a", { ...change({ sort: turns[turn + 1] }), "data-focus": field, title: "Sort" }, label);
  return h(`th.${style}`, { "aria-sort": ["descending", "ascending"][turn] }, anchor);
}

/** `change` gives the attributes of a link to the list with other parameters. */
export function table(name, kind, items, search, change) {
  const layout = columns(name, kind, search, items);
  const row = (item, index) => {
    const onclick = (event) => {
      if (!event.target.closest("a") && getSelection().isCollapsed)
        location.hash = link([name, "items", item.position], search);
    };
    const cells = layout.map(([, style, cell]) => h(`td.${style}`, cell(item)));
    return h("tr", { onclick, "data-same-group": item.group === items[index - 1]?.group }, cells);
  };
  const headers = layout.map((column) => header(column, search.sort, change));
  return h("table.items", h("thead", h("tr", headers)), h("tbody", items.map(row)));
}
