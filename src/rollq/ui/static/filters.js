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
export function filterForm({ config: { kind }, experiment }, apply) {
  // A field with the name "contains" would hide the form's method of that name.
  const input = (filter, label, attributes) =>
    h("input", { "data-filter": filter, "aria-label": label, ...attributes });
  const bounds = (label, field, step) =>
    h(
      "span.field",
      label,
      input(`${field}_min`, `${label} from`, { placeholder: "min", type: "number", step }),
      input(`${field}_max`, `${label} to`, { placeholder: "max", type: "number", step }),
    );
  const states = Object.keys(STATES).map((state) => h("option", { value: state }, words(state)));
  const purposes = Object.entries({ "": "any episode", false: "training", true: "evaluation" }).map(
    ([value, label]) => h("option", { value }, label),
  );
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
    input("contains", "Search in the text", { placeholder: "Search in the text", type: "search" }),
    h(
      "select",
      { "data-filter": "state", "aria-label": "State" },
      h("option", { value: "" }, "any state"),
      states,
    ),
    experiment && h("select", { "data-filter": "evaluation", "aria-label": "Evaluations" }, purposes),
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
  const fields = [...form.querySelectorAll("[data-filter]")];
  source.hidden = true;
  return {
    content: form,
    read: () => Object.fromEntries(fields.map((field) => [field.dataset.filter, field.value])),
    write(filters) {
      for (const field of fields) if (field !== typingIn) field.value = filters[field.dataset.filter] ?? "";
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
