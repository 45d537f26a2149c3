// One item, or the runs of a group side by side.

import { get, link, load, poll, scanningText } from "./api.js";
import { runCard, section, standing, textView } from "./cards.js";
import { badgeList, button, fill, h, oneLine, point, refill } from "./dom.js";
import { searchOf } from "./filters.js";
import { apart, count, many, plural, real, versionRange } from "./format.js";
import { taskLink } from "./task.js";
import { colouring, tokenLegend } from "./tokens.js";

const OPENINGS = ["prompt", "messages"];

/** Take the prompt and the first messages that all these items share out of each, to show them once. */
function takeShared(items) {
  const shared = {};
  for (const part of OPENINGS) {
    const lists = items.filter((item) => !item.error).map((item) => item.parts[part]?.blocks ?? []);
    const same = (block, index) =>
      lists.every((list) => JSON.stringify(list[index]) === JSON.stringify(block));
    const end = lists[0]?.findIndex((block, index) => !same(block, index));
    if (lists.length < 2 || !lists[0].length || end === 0) continue;
    const length = end < 0 ? lists[0].length : end;
    shared[part] = {
      blocks: lists[0].slice(0, length),
      cut: end < 0 && items.some((item) => item.parts[part]?.cut),
    };
    for (const list of lists) list.splice(0, length);
  }
  return shared;
}

/** Each per-token field's range over all the items, so that a colour means the same on every card. */
function ranges(items) {
  const found = new Map();
  for (const [field, { low, high }] of items.flatMap((item) => Object.entries(item.per_token))) {
    const known = found.get(field) ?? { low, high };
    found.set(field, { low: Math.min(low, known.low), high: Math.max(high, known.high) });
  }
  return found;
}

function purpose({ episode }) {
  return episode?.evaluation ? "evaluation" : episode?.epoch != null && `epoch ${episode.epoch}`;
}

function groupHeading(steps, parameters, group, nouns) {
  const place = { start: group.start || null, step: group.step || null };
  function pager(noun, key, size, total) {
    const start = group[key];
    const go = (label, to) =>
      button(label, to >= 0 && to < total && link(steps, { ...parameters, ...place, [key]: to || null }));
    const shown = `${start + 1}–${Math.min(start + size, total)} of ${count(total)}`;
    return (
      total > size && [go(`‹ Earlier ${noun}`, start - size), shown, go(`Later ${noun} ›`, start + size)]
    );
  }
  const badges = [
    group.source,
    purpose(group.items[0]),
    plural(group.run_count, nouns.run),
    group.size > group.run_count && plural(group.size, nouns.step),
    versionRange(group.versions) + (group.versions.length > 1 ? ": as stale as its oldest member" : ""),
    group.mean_reward != null && `mean reward ${real(group.mean_reward)}`,
  ];
  return [
    h("h1", group.task_id ? `Task ${group.task_id}` : `Group ${steps[2]}`),
    badgeList(badges),
    group.task_id && button("This task over the run", taskLink(steps[0], group)),
    pager(many(nouns.run), "start", group.page_size, group.run_count),
    pager(many(nouns.step), "step", group.page_steps, Math.max(...group.runs.map((run) => run.steps))),
  ];
}

/** Previous and Next go through the items that the list's filters match, in its order. */
function neighbours(steps, carried, signal) {
  const buttons = { previous: button("‹ Previous"), next: button("Next ›") };
  const progress = h("span.scanning");
  const trouble = poll(2000, signal, async () => {
    const scanning = (share) => fill(progress, scanningText(share));
    const found = await get([...steps, "neighbours"], searchOf(carried), signal, scanning).finally(() =>
      fill(progress),
    );
    for (const [side, position] of Object.entries(found)) {
      point(buttons[side], position && link([steps[0], "items", position], carried));
    }
  });
  trouble.hidden = true;
  return [Object.values(buttons), progress, trouble];
}

function itemHeading(steps, carried, item, signal) {
  const group = button("Its group", link([steps[0], "groups", item.group], carried));
  return [
    h("h1", `${item.parts.task ? "Task" : "Item"} ${item.position}`),
    neighbours(steps, carried, signal),
    !item.parts.task && [group, item.task_id && button(`Task ${item.task_id}`, taskLink(steps[0], item))],
    badgeList([purpose(item)]),
    item.source && h("span.badge", oneLine(`source ${item.source}`)),
  ];
}

function render(steps, parameters, data, carried, signal) {
  const [name, kind] = steps;
  const { items, tokenizer } = data;
  const parts = items.flatMap((item) => Object.values(item.parts));
  const hasTokens = items.some((item) => "prompt" in item.lengths);
  const hasCalls = parts.some((part) => part.blocks.some((block) => block.call));
  const isEpisode = items.some((item) => item.episode);
  const nouns = isEpisode ? { run: "episode", step: "branch" } : { run: "run", step: "step" };
  // Calls, turns and what a search has found are all easier to see in text.
  const forText = hasCalls || isEpisode || parameters.contains;
  const usual = (tokenizer && !forText) || !parts.length ? "tokens" : "text";
  const asTokens = hasTokens && (parameters.view ?? usual) === "tokens";
  const fields = ranges(items);
  const field = [parameters.colour, "logprobs", ...fields.keys()].find((one) => fields.has(one));
  const colours = field && colouring(field, fields.get(field));

  const runs = data.runs ?? [{ steps: 1, reward: items[0].reward, shown: [items[0].position] }];
  const stepsOf = (run) => run.shown.map((position) => items.find((item) => item.position === position));
  const shared = Object.entries(takeShared(runs.flatMap((run) => stepsOf(run).slice(0, 1))));
  const whole = kind === "groups" ? "An item's own page shows more." : "rollq query --full prints the rest.";
  const colourBy = (colour) => link(steps, { ...parameters, view: "tokens", colour });
  const layout = {
    asTokens,
    promptIsShared: shared.length > 0,
    singleSteps: runs.every((run) => run.steps === 1),
  };
  const write = apart([...runs, ...items].map((one) => one.reward));
  const options = { ...layout, name, carried, colours, colourBy, whole, write, nouns, signal };
  const choice = (label, view) =>
    button(label, link(steps, { ...parameters, view }), {
      "aria-current": asTokens === (view === "tokens") && "true",
    });
  const choose = (colour) => (location.hash = colourBy(colour));
  return {
    title: h(
      "div.title",
      h(
        "div.heading",
        data.runs
          ? groupHeading(steps, parameters, data, nouns)
          : itemHeading(steps, carried, items[0], signal),
      ),
      hasTokens &&
        h(
          "div.heading",
          asTokens && tokenLegend(colours, [...fields.keys()], choose),
          h("nav.switch", choice("Text", "text"), choice("Tokens", "tokens")),
        ),
    ),
    body: [
      hasTokens &&
        !tokenizer &&
        (asTokens || items.some((item) => item.only_ids.length)) &&
        h("div.note", "Start the viewer with ", h("code", "--tokenizer"), " to read token ids as text."),
      shared.length > 0 &&
        h(
          "div.card.shared",
          shared.map(([part, text]) => section(`shared ${part}`, null, textView(text, options))),
        ),
      h(
        "div.members",
        runs.map((run) => runCard(run, stepsOf(run), options)),
      ),
    ],
  };
}

/** Says what has been deleted since the page was made. Its content stays, since someone may be reading it. */
function loss(data, found) {
  if (found.id !== data.id) return "This buffer has been deleted, and its name now belongs to another.";
  if (found.items.length) return null;
  return `Retention has deleted this ${data.runs ? "group" : "item"}. The page shows what it had loaded before.`;
}

function follow([name, kind, position], data, content, notes, reload, signal) {
  return poll(1000, signal, async () => {
    const found = await get(
      [name, "states"],
      kind === "groups" ? { group: position } : { rows: position },
      signal,
    );
    const lost = loss(data, found);
    if (!lost && found.digest !== data.digest) return reload();
    const note = lost ?? data.caveat;
    refill(notes, note && h("div.note", { role: "status", "data-topic": "retention" }, note));
    for (const item of data.items) {
      const now = found.id === data.id && found.items.find((one) => one.position === item.position);
      const place = content.querySelector(`.standing[data-position="${item.position}"]`);
      refill(place, standing(now || { ...item, state: "deleted", drop_reason: null }));
    }
  });
}

export function detailPage(...steps) {
  const content = h("div.detail");
  function update(parameters, asking) {
    const again = new AbortController();
    const signal = AbortSignal.any([asking, again.signal]);
    const reload = () => {
      again.abort();
      update(parameters, asking);
    };
    const { start, step, view, colour } = parameters;
    const carried = { ...searchOf(parameters), view, colour };
    load(
      content,
      signal,
      () => get(steps, { start, step }, signal),
      (data) => {
        const [notes, { title, body }] = [h("div.notes"), render(steps, parameters, data, carried, signal)];
        return [follow(steps, data, content, notes, reload, signal), title, h("div.stack", notes, body)];
      },
    );
  }
  return { content, update };
}
