// The columns that sum up the runs of a group or a source, drawn so that the odd one stands out.

import { h } from "./dom.js";
import { apart, count } from "./format.js";
import { meter } from "./states.js";

/** A dot for each reward, on a line from `low` to `high`. */
function dots(rewards, low, high, write) {
  const dot = (reward) => h("span", { style: { "--at": high > low ? (reward - low) / (high - low) : 0.5 } });
  const title = rewards.length > 0 && `${write(rewards[0])} to ${write(rewards.at(-1))}`;
  return h("span.dots", { title }, rewards.map(dot));
}

/** With `sources`, a row's rewards are drawn on the scale of its own source. */
export function figureColumns(rows, sources) {
  const write = apart(rows.map((row) => row.mean_reward));
  const longest = Math.max(...rows.map((row) => row.mean_length));
  const everything = rows.flatMap((row) => row.rewards).sort((a, b) => a - b);
  function spread(row) {
    const scale = sources?.find((one) => one.source === row.source).rewards ?? everything;
    return dots(row.rewards, scale[0], scale.at(-1), write);
  }
  const flagged = (figure, row, ...text) => h("span", { "data-odd": row.odd?.includes(figure) }, text);
  const reward = (row) => [write(row.mean_reward), row.not_finite > 0 && ` (${row.not_finite} not finite)`];
  return [
    ["Runs", "number", (row) => count(row.runs)],
    ["Mean reward", "number", (row) => flagged("reward", row, reward(row))],
    ["", "wide", spread],
    ["Mean tokens", "number", (row) => flagged("length", row, count(row.mean_length))],
    ["", "wide", (row) => meter(row.mean_length / longest, "all")],
    ["Longest", "number", (row) => count(row.longest)],
  ];
}
