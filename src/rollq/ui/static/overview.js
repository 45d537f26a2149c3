// The first page: every buffer at a glance.

import { get, link, poll } from "./api.js";
import { empty, h, refill } from "./dom.js";
import { ago, bytes, compact, count } from "./format.js";
import { STATES, badges, figure, noteList, stateBar, stateLabel, wasted } from "./states.js";

function summary({ stats, rates, notes }) {
  const tally = (state) => h("div", { "data-zero": !stats[state] }, stateLabel(state), count(stats[state]));
  return [
    h("div.heading", h("h2", stats.name), badges(stats)),
    stateBar(stats),
    h("div.tallies", Object.keys(STATES).map(tally)),
    h(
      "div.figures",
      figure("written/s", compact(rates?.written)),
      figure("served/s", compact(rates?.served)),
      wasted(stats),
      figure("stored", bytes(stats.bytes)),
      figure("last write", ago(stats.seconds_since_write)),
    ),
    noteList(notes),
  ];
}

export function overviewPage(signal) {
  const grid = h("div.overview");
  const nothing = empty(
    "No buffers yet",
    "A producer declares one, and so does ",
    h("code", "rollq buffers create NAME"),
    ". It will appear here by itself.",
  );
  let cards = new Map();
  const trouble = poll(1000, signal, async () => {
    const buffers = await get([], {}, signal);
    // Cards stay in place between polls, or a click that spans one would be lost.
    const card = (name) => cards.get(name) ?? h("a.card", { href: link([name]) });
    cards = new Map(buffers.map(({ stats }) => [stats.name, card(stats.name)]));
    for (const buffer of buffers) refill(cards.get(buffer.stats.name), summary(buffer));
    const wanted = cards.size ? [...cards.values()] : [nothing];
    if (wanted.length !== grid.children.length || wanted.some((one, index) => one !== grid.children[index])) {
      grid.replaceChildren(...wanted);
    }
  });
  return { content: [trouble, h("h1", "Buffers"), grid] };
}
