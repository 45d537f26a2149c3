// An experiment's history: its versions and rollbacks, its evaluations, and the attempts that stored nothing.

import { get, link, poll } from "./api.js";
import { badgeList, button, columnTable, h, oneLine, refill } from "./dom.js";
import { apart, count, moment, plural } from "./format.js";
import { figure, meter } from "./states.js";
import { taskLink } from "./task.js";

const faint = (text) => h("span.faint", text);

/** The way between an experiment's two pages. */
export function experimentSwitch(name, current) {
  const choice = (label, steps) =>
    button(label, link(steps), { "aria-current": label === current && "true" });
  return h("nav.switch", choice("Experiences", [name]), choice("History", [name, "history"]));
}

function card(title, rows, total, columns, rowAttributes) {
  const cut = total > rows.length && faint(`${count(rows.length)} of ${count(total)}`);
  const table = rows.length ? columnTable(columns, rows, rowAttributes) : h("p.faint", "None");
  return h("section.card.summary", h("div.heading", h("h2", title), cut), h("div.scroller", table));
}

function versionCard(name, { versions, rollbacks, figures }, batches) {
  const published = versions.map((one) => ({ ...one, at: one.published_at }));
  const events = [...published, ...rollbacks].sort((a, b) => b.at - a.at);
  const isRollback = (event) => "discarded_groups" in event;
  const ofStep = ({ step }) => ({ model_version_min: step, model_version_max: step });
  const step = (event) =>
    isRollback(event)
      ? h("strong", `rolled back to ${event.step}`)
      : h(
          "a",
          { href: link([name], { ...ofStep(event), state: event.revoked ? "dropped" : null }) },
          event.step,
        );
  function remarks(event) {
    if (isRollback(event)) return `${plural(event.discarded_groups, "group")} discarded`;
    const saved = !event.revoked && figures.saved.includes(event.step);
    return badgeList([
      event.id === figures.version && "current",
      event.revoked && "revoked",
      saved && "saved",
    ]);
  }
  function batch(event) {
    const own = ({ step, state }) => step === event.step && (state === "undone") === event.revoked;
    const anchor = ({ number }) =>
      h("a.batch-link", { href: link([name], { consumer: "trainer", batch: number }) }, `batch ${number}`);
    return batches.filter(own).map(anchor);
  }
  const columns = [
    ["Step", "name", step],
    ["", "plain", remarks],
    ["Trained on", "plain", batch],
    ["Weights", "name", (event) => oneLine(event.weights)],
    ["Time", "number", (event) => faint(moment(event.at))],
  ];
  const attributes = (event) => ({ "data-stands-out": isRollback(event), "data-void": event.revoked });
  return card("Versions and rollbacks", events, 0, columns, attributes);
}

function evaluationCard(name, { evaluations }) {
  const rewards = evaluations.map((one) => one.mean_reward).filter(Number.isFinite);
  const [write, low, high] = [apart(rewards), Math.min(0, ...rewards), Math.max(0, ...rewards)];
  const episodes = ({ step }) =>
    link([name], { evaluation: true, model_version_min: step, model_version_max: step });
  const progress = (one) => [
    `${count(one.finished)} of ${count(one.total)}`,
    one.failed > 0 && `, ${count(one.failed)} failed`,
    one.cancelled && ", cancelled",
  ];
  const columns = [
    ["Step", "name", (one) => h("a", { href: episodes(one) }, one.step)],
    ["Tasks", "name", (one) => h("a", { href: link([one.tasks]) }, oneLine(one.tasks))],
    ["Finished", "plain", progress],
    ["Mean reward", "number", (one) => write(one.mean_reward)],
    ["", "wide", (one) => one.mean_reward != null && meter((one.mean_reward - low) / (high - low), "all")],
  ];
  return card("Evaluations", evaluations.toReversed(), 0, columns, (one) => ({ "data-void": one.cancelled }));
}

function attemptCards(name, { open, failures, figures }) {
  const task = ({ task, source }) =>
    h("a", { href: taskLink(name, { task_id: task, source }) }, oneLine(task));
  const columns = [
    ["Task", "name", task],
    ["Source", "name", (one) => oneLine(one.source)],
    ["Group", "number", (one) => one.group],
    ["Episode", "number", (one) => one.run],
    ["Version", "number", (one) => one.version],
    ["Dealt", "number", (one) => faint(moment(one.dealt_at))],
  ];
  const outcome = [
    ["Outcome", "plain", (one) => h("span", { "data-odd": one.state === "failed" }, one.state)],
    ["Reason", "wrap", (one) => one.reason],
  ];
  const ended = figures.failed_attempts + figures.cancelled_attempts;
  const oldestFirst = open.toSorted((a, b) => a.dealt_at - b.dealt_at);
  return [
    card("Open episodes", oldestFirst, figures.open_episodes, columns),
    card("Failed and cancelled attempts", failures.toReversed(), ended, [...columns, ...outcome]),
  ];
}

function counts(figures) {
  return [
    figure("step", count(figures.step)),
    figure("finished", count(figures.finished_episodes)),
    figure("open", count(figures.open_episodes)),
    figure("not dealt yet", count(figures.waiting_episodes)),
    figure("failed attempts", count(figures.failed_attempts)),
    figure("groups given up", count(figures.failed_groups)),
    figure("constant groups", count(figures.constant_groups), "All their episodes had the same reward"),
  ];
}

export function historyPage(name, signal) {
  const [flow, pair, attempts] = ["div.figures", "div.side-by-side", "div.stack"].map((one) => h(one));
  const batches = [];
  let course;
  const trouble = poll(2000, signal, async () => {
    const ask = () => get([name, "history"], { start: batches.at(-1)?.number }, signal);
    let data = await ask();
    // A rollback undoes batches that are known already, and so does declaring the experiment anew.
    if (course !== (course = `${data.id} ${data.figures.rollbacks}`) && batches.splice(0).length)
      data = await ask();
    batches.push(...data.batches);
    refill(flow, counts(data.figures));
    refill(pair, versionCard(name, data, batches), evaluationCard(name, data));
    refill(attempts, attemptCards(name, data));
  });
  const heading = h("div.heading", h("h1", name), experimentSwitch(name, "History"));
  return { content: [trouble, h("div.title", heading, flow), h("div.stack", pair, attempts)] };
}
