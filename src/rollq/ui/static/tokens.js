// Tokens coloured by a field that has a number for each. Long sequences come a window at a time.

import { get, insist } from "./api.js";
import { fill, h } from "./dom.js";
import { count, plural, real } from "./format.js";

// At this log-probability and below, a token has the strongest colour.
const UNLIKELIEST = -6;

/** How a field is coloured: `heat` takes a value to between -1 and 1, and `ends` label the legend. */
export function colouring(field, { low, high }) {
  if (field.includes("logprob") && high <= 0) {
    // The root spreads the likely tokens, which are most of them, over more of the scale.
    const heat = (value) => Math.sqrt(Math.min(value / UNLIKELIEST, 1));
    return { field, scale: "surprise", heat, ends: ["0", `≤ ${UNLIKELIEST}`] };
  }
  if (low < 0 || field === "advantages") {
    const most = Math.max(-low, high) || 1;
    return { field, scale: "signed", heat: (value) => value / most, ends: [real(-most), real(most)] };
  }
  const heat = (value) => (high > low ? (value - low) / (high - low) : 0);
  return { field, scale: "amount", heat, ends: [real(low), real(high)] };
}

function token({ ids, pieces, action_mask, logprobs, fields }, index, start, colours) {
  const [id, piece, logprob] = [ids[index], pieces?.[index], logprobs?.[index]];
  const masked = action_mask != null && !action_mask[index];
  const facts = [`token ${start + index}`, `id ${id}`];
  if (logprob != null) facts.push(`log-probability ${real(logprob)} (${real(100 * Math.exp(logprob))}%)`);
  for (const [field, values] of Object.entries(fields)) facts.push(`${field} ${real(values[index])}`);
  if (masked) facts.push("masked");
  const values =
    colours?.field === "logprobs" ? logprobs : Object.hasOwn(fields, colours?.field) && fields[colours.field];
  const value = values ? Number(values[index]) : 0;
  const heat = values && Number.isFinite(value) ? colours.heat(value) : 0;
  const attributes = {
    title: facts.join(" · "),
    "data-masked": masked,
    "data-odd": !Number.isFinite(value),
    "data-below": heat < 0,
    style: { "--heat": Math.abs(heat).toFixed(2) },
  };
  return piece == null ? h("span.token.id", attributes, id) : h("span.token", attributes, piece);
}

export function tokenView(name, position, part, colours, signal) {
  const [text, footer] = [h("div.text.tokens", { "data-scale": colours?.scale }), h("div.more")];
  let next = 0;
  async function extend(start) {
    fill(footer, h("span.faint", "Loading…"));
    const steps = [name, "items", position, "tokens", part];
    const found = await insist(footer, signal, () => get(steps, { start }, signal));
    if (!found) return;
    const gap = start > next && h("div.gap", `${plural(start - next, "token")} skipped`);
    if (gap) text.append(gap);
    text.append(...found.ids.map((_, index) => token(found, index, start, colours)));
    if (gap) text.scrollTop = text.scrollHeight;
    next = start + found.ids.length;
    const last = found.total - found.ids.length;
    const go = (label, to, focus) => h("button", { onclick: () => extend(to), "data-focus": focus }, label);
    fill(
      footer,
      found.misfits.map((misfit) => h("div.note", `Not coloured: ${misfit}`)),
      next < found.total &&
        go(`Show more (${count(found.total - next)} left)`, next, `more ${position} ${part}`),
      next < last && go("Skip to the end", last),
    );
  }
  extend(0);
  return [text, footer];
}

/** The scale, and the choice of the field. */
export function tokenLegend(colours, fields, choose) {
  const options = fields.map((field) =>
    h("option", { value: field, selected: field === colours.field }, field),
  );
  const attributes = {
    "aria-label": "Colour by",
    "data-focus": "colour",
    onchange: (event) => choose(event.target.value),
  };
  return h(
    "span.legend",
    colours && [
      h("select", attributes, options),
      h("span", { "data-scale": colours.scale }, colours.ends[0], h("span.ramp"), colours.ends[1]),
    ],
    h("span.token", { "data-masked": true }, "masked"),
  );
}
