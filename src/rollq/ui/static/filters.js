// The parameters that choose and order a list's items, and the form that sets them.

import { h, refill } from "./dom.js";
import { words } from "./format.js";
import { STATES } from "./states.js";

// These say where on a list or on an item's page the reader is, and how it is shown.
const PLACES = ["before", "after", "key", "start", "step", "view", "colour"];

/** The filters and the order. They go along to an item, for its Previous and Next and for the way back. */
export function searchOf(parameters) {
  return Object.fromEntries(Object.entries(parameters).filter(([name]) => !PLACES.includes(name)));
}

/** `apply` is called when a field has changed. */
export function filterForm(kind, apply) {
  const input = (name, label, attributes) => h("input", { name, "aria-label": label, ...attributes });
  const bounds = (label, field, step) =>
    h(
      "span.field",
      label,
      input(`${field}_min`, `${label} from`, { placeholder: "min", type: "number", step }),
      input(`${field}_max`, `${label} to`, { placeholder: "max", type: "number", step }),
    );
  const states = Object.keys(STATES).map((state) => h("option", { value: state }, words(state)));
  const known = h("datalist", { id: "sources" });
  const source = h(
    "span.field",
    "Source",
    input("source", "Source", { placeholder: "any", list: known.id }),
    known,
  );
  const onchange = (event) => {
    event.preventDefault();
    typingIn = null;
    apply();
  };
  // Leaving one field applies it, which must not wipe what is already being typed into the next.
  let typingIn;
  const form = h(
    "form.filters",
    { onchange, onsubmit: onchange, oninput: (event) => (typingIn = event.target) },
    h("select", { name: "state", "aria-label": "State" }, h("option", { value: "" }, "any state"), states),
    source,
    kind === "experience" && [
      bounds("Reward", "reward", "any"),
      bounds("Version", "model_version", 1),
      h("span.field", "Task", input("task_id", "Task", { placeholder: "id" })),
    ],
    bounds("Position", "position", 1),
    // Without this, Enter does not submit a form of several fields.
    h("button", { type: "submit", hidden: true }),
  );
  source.hidden = true;
  return {
    content: form,
    read: () => Object.fromEntries(new FormData(form)),
    write(filters) {
      for (const field of form.elements) if (field !== typingIn) field.value = filters[field.name] ?? "";
      if (filters.source) source.hidden = false;
    },
    /** A buffer without sources has no such field. */
    suggest(sources) {
      refill(
        known,
        sources.map((value) => h("option", { value })),
      );
      if (sources.length) source.hidden = false;
    },
  };
}
