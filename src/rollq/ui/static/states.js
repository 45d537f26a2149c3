// The six states, and the notes that say what a buffer waits for.

import { badgeList, h } from "./dom.js";
import { count, percent, words } from "./format.js";

export const STATES = {
  ready: "Can be read now",
  in_flight: "In a batch that is not acknowledged yet",
  held: "Waits for the rest of its group, or for a reward or another field",
  stale: "Below the model version that the consumers ask for. A group is as stale as its oldest member",
  consumed: "Served as often as the buffer allows",
  dropped: "Will never be served",
};

export function stateLabel(state, reason) {
  const label = reason ? `${words(state)}: ${words(reason)}` : words(state);
  return h("span.state", { "data-state": state, title: STATES[state] }, label);
}

export function stateBar(stats) {
  const stretch = (state) =>
    h("span", {
      "data-state": state,
      title: `${count(stats[state])} ${words(state)}`,
      style: { "flex-grow": stats[state] },
    });
  const present = Object.keys(STATES).filter((state) => stats[state]);
  return h("div.state-bar", present.map(stretch));
}

export function badges({ config, ended, experiment }) {
  const uses =
    config.max_uses === null ? "unlimited replay" : config.max_uses > 1 && `${config.max_uses} uses`;
  const labels = [
    experiment ? "experiment" : `${config.kind}s`,
    !experiment && config.order,
    uses,
    config.group_size && `groups of ${config.group_size}`,
    config.pace &&
      `${config.pace.groups_per_version} groups a version, ${config.pace.max_staleness} behind at most`,
    config.capacity && `capacity ${count(config.capacity)}`,
    ended && "ended",
  ];
  return badgeList(labels);
}

export function noteList(notes) {
  return notes
    .filter((note) => note.topic !== "ended")
    .map((note) => h("div.note", { "data-topic": note.topic }, note.text));
}

/** A bar that is filled to `share`, with a mark at `target`. */
export function meter(share, state, target) {
  return h(
    "span.meter",
    { "data-state": state, style: { "--share": share || 0, "--target": target ?? 0 } },
    target != null && h("span.target", { title: `target ${percent(target)}` }),
  );
}

export function figure(label, value, title) {
  return h("div.figure", { title }, h("span.label", label), h("strong", value));
}

export function wasted(stats) {
  const meaning = `${count(stats.wasted)} of ${count(stats.written)} are stale or dropped, and were never used`;
  return figure("wasted", percent(stats.written ? stats.wasted / stats.written : null), meaning);
}

/** `write` is the `apart` of the rewards that are shown together. */
export function reward(value, write) {
  const odd = value != null && !Number.isFinite(value);
  return h("span.reward", { "data-odd": odd, title: value }, write(value));
}
