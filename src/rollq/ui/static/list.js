// The filterable, paged list of a buffer's items.

import { get, link, load } from "./api.js";
import { button, empty, fill, h, refill } from "./dom.js";
import { bytes, count, plural, real, moment, words } from "./format.js";
import { STATES, stateLabel } from "./states.js";

export function reward(value) {
  const odd = value != null && !Number.isFinite(value);
  return h("span.reward", { "data-odd": odd }, real(value));
}

/** Each column's header, class and cell. */
function columns(name, kind) {
  const position = (item) => h("a", { href: link([name, "items", item.position]) }, item.position);
  const group = (item) =>
    h(
      "a",
      { href: link([name, "groups", item.group]), title: "Open its group" },
      item.task_id || `#${item.group}`,
    );
  const middle =
    kind === "task"
      ? [
          ["Priority", "number", (item) => real(item.priority)],
          ["Size", "number", (item) => bytes(item.size)],
        ]
      : [
          ["Task", "task", group],
          ["Version", "number", (item) => item.model_version],
          ["Reward", "number", (item) => reward(item.reward)],
          ["Tokens", "number", (item) => count(item.tokens)],
        ];
  return [
    ["Position", "number", position],
    ["State", "plain", (item) => stateLabel(item.state, item.drop_reason)],
    ...middle,
    ["Uses", "number", (item) => count(item.uses)],
    [kind === "task" ? "Task" : "Text", "preview", (item) => item.preview],
    ["Written", "number", (item) => h("span.faint", moment(item.written_at))],
  ];
}

function table(name, kind, items) {
  const layout = columns(name, kind);
  const row = (item, index) => {
    const onclick = (event) => {
      if (!event.target.closest("a") && getSelection().isCollapsed)
        location.hash = link([name, "items", item.position]);
    };
    const cells = layout.map(([, style, cell]) => h(`td.${style}`, cell(item)));
    return h("tr", { onclick, "data-same-group": item.group === items[index - 1]?.group }, cells);
  };
  const headers = layout.map(([label, style]) => h(`th.${style}`, label));
  return h("table.items", h("thead", h("tr", headers)), h("tbody", items.map(row)));
}

function filterForm(name, kind) {
  const input = (field, label, placeholder, step) =>
    h("input", { name: field, "aria-label": label, placeholder, type: step ? "number" : "text", step });
  const bounds = (label, field, step) =>
    h(
      "span.field",
      label,
      input(`${field}_min`, `${label} from`, "min", step),
      input(`${field}_max`, `${label} to`, "max", step),
    );
  const states = Object.keys(STATES).map((state) => h("option", { value: state }, words(state)));
  const apply = (event) => {
    event.preventDefault();
    location.hash = link([name], Object.fromEntries(new FormData(form)));
  };
  const form = h(
    "form.filters",
    { onchange: apply, onsubmit: apply },
    h("select", { name: "state", "aria-label": "State" }, h("option", { value: "" }, "any state"), states),
    kind === "experience" && [
      bounds("Reward", "reward", "any"),
      bounds("Version", "model_version", 1),
      h("span.field", "Task", input("task_id", "Task", "id")),
    ],
    bounds("Position", "position", 1),
  );
  return form;
}

function pager(name, filters, { items, older, newer }) {
  const go = (label, possible, place) => button(label, possible && link([name], { ...filters, ...place }));
  return [
    go("Newest", newer, {}),
    go("‹ Newer", newer && items.length, { after: items[0]?.position }),
    go("Older ›", older && items.length, { before: items.at(-1)?.position }),
    go("Oldest", older, { after: 0 }),
  ];
}

export function itemList(name, currentStats) {
  const { kind } = currentStats().config;
  const form = filterForm(name, kind);
  const [matches, clear, news, pages, rows] = ["span.matches", "span", "span", "nav.pager", "div.rows"].map(
    (one) => h(one),
  );
  let listed, counted, reload, typingIn;
  // Leaving one field applies it, which must not wipe what is already being typed into the next.
  form.addEventListener("input", (event) => (typingIn = event.target));
  form.addEventListener("change", () => (typingIn = null));

  function countMatches(filters, signal) {
    const { written, deleted } = currentStats();
    const key = JSON.stringify([filters, written]);
    if (key === counted) return;
    counted = null;
    if (!Object.keys(filters).length) return fill(matches, `${count(written - deleted)} stored`);
    // Counting scans the buffer, so the rows never wait for it, and turning a page does not repeat it.
    fill(matches, "counting…");
    get([name, "count"], filters, signal).then(
      (number) => {
        counted = key;
        fill(matches, `${count(number)} matching`);
      },
      () => signal.aborted || fill(matches),
    );
  }

  function update(parameters, signal) {
    const { before, after, ...filters } = parameters;
    const filtered = Object.keys(filters).length > 0;
    for (const field of form.elements) {
      if (field !== typingIn) field.value = filters[field.name] ?? "";
    }
    fill(clear, filtered && h("a", { href: link([name]) }, "Clear filters"));
    listed = currentStats().written;
    reload = before || after ? null : () => update(parameters, signal);
    notice();
    load(rows, get([name, "items"], parameters, signal), signal, (page) => {
      fill(pages, pager(name, filters, page));
      if (page.items.length) return table(name, kind, page.items);
      if (filtered) return empty("Nothing matches these filters");
      return empty(listed ? "Nothing is stored here" : "Nothing has been written yet");
    });
    countMatches(filters, signal);
  }

  // Rows that moved by themselves could not be read, so new items are only offered.
  const offer = h("button.news", { onclick: () => reload() });
  function notice() {
    const fresh = currentStats().written - listed;
    if (fresh > 0 && reload && !listed) return reload();
    refill(offer, `Show ${plural(fresh, "new item")}`);
    if (fresh <= 0 || !reload) offer.remove();
    else if (!offer.isConnected) news.append(offer);
  }

  const title = h("h2", kind === "task" ? "Tasks" : "Experiences");
  const content = h("section.card.list", h("div.heading", title, matches, clear, news, pages), form, rows);
  return { content, update, notice };
}
