// The branches of an experiment's episode: which turns each has, where it began, and why.

import { h } from "./dom.js";
import { count, plural } from "./format.js";

const CAUSES = {
  drift: "The same text came back as other tokens.",
  reasoning: "Earlier reasoning was left out of the prompt.",
  conversation: "Another conversation began, such as a sub-agent's or one after compaction.",
};

/** Turns count from 1. Those of two branches may alternate, so only the last one's number is known. */
export function turnsOf({ turns, last_turn }) {
  return turns > 1 ? `${count(turns)} turns, up to turn ${last_turn + 1}` : `turn ${last_turn + 1}`;
}

function place({ parent, shared, before, there, here }, cause) {
  if (!shared) return null;
  const onwards = ({ text, ids }) => [
    text != null && [h("span.faint", `…${before}`), h("mark", text), "…"],
    (text == null || cause === "drift") && h("div.faint", `ids ${ids.join(" ")} …`),
  ];
  const side = (label, way) => [h("dt", label), h("dd.text", onwards(way))];
  return [
    ` It parts from branch ${parent} after ${plural(shared, "token")}.`,
    h("dl", side("there", there), side("here", here)),
  ];
}

export function forkNote({ episode, fork }) {
  const cause = episode?.branch;
  return Object.hasOwn(CAUSES, cause) && h("div.note.fork", CAUSES[cause], fork && place(fork, cause));
}
