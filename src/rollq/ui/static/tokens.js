// Tokens coloured by mask and log-probability. Long sequences come a window at a time.

import { get } from "./api.js";
import { failure, fill, h } from "./dom.js";
import { count, plural, real } from "./format.js";

// At this log-probability and below, a token has the strongest colour.
const UNLIKELIEST = -6;

function token({ ids, pieces, action_mask, logprobs }, index, start) {
  const [id, piece, logprob] = [ids[index], pieces?.[index], logprobs?.[index]];
  const masked = action_mask != null && !action_mask[index];
  const facts = [`token ${start + index}`, `id ${id}`];
  if (logprob != null) facts.push(`log-probability ${real(logprob)} (${real(100 * Math.exp(logprob))}%)`);
  if (masked) facts.push("masked");
  const surprise = Number.isFinite(logprob) ? Math.min(Math.max(logprob / UNLIKELIEST, 0), 1) : 0;
  const attributes = {
    title: facts.join(" · "),
    "data-masked": masked,
    "data-odd": logprob != null && !Number.isFinite(logprob),
    // The root spreads the likely tokens, which are most of them, over more of the scale.
    style: { "--surprise": Math.sqrt(surprise).toFixed(2) },
  };
  return piece == null ? h("span.token.id", attributes, id) : h("span.token", attributes, piece);
}

export function tokenView(name, position, part, signal) {
  const [text, footer] = [h("div.text.tokens"), h("div.more")];
  let next = 0;
  async function extend(start) {
    fill(footer, h("span.faint", "Loading…"));
    try {
      const found = await get([name, "items", position, "tokens", part], { start }, signal);
      const gap = start > next && h("div.gap", `${plural(start - next, "token")} skipped`);
      if (gap) text.append(gap);
      text.append(...found.ids.map((_, index) => token(found, index, start)));
      if (gap) text.scrollTop = text.scrollHeight;
      next = start + found.ids.length;
      const last = found.total - found.ids.length;
      const go = (label, to) => h("button", { onclick: () => extend(to) }, label);
      fill(
        footer,
        found.misfits.map((misfit) => h("div.note", `Not coloured: ${misfit}`)),
        next < found.total && go(`Show more (${count(found.total - next)} left)`, next),
        next < last && go("Skip to the end", last),
      );
    } catch (error) {
      fill(footer, failure(error));
    }
  }
  extend(0);
  return [text, footer];
}

export function tokenLegend() {
  return h(
    "span.legend",
    h("span", "log-probability 0", h("span.ramp"), `≤ ${UNLIKELIEST}`),
    h("span.token", { "data-masked": true }, "masked"),
  );
}
