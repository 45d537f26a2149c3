// One task over the whole run: what it asks, how its reward went, and its groups.

import { get, link, poll, scanningText } from "./api.js";
import { section, textView } from "./cards.js";
import { rewardChart } from "./charts.js";
import { badgeList, button, columnTable, empty, fill, h, oneLine, refill } from "./dom.js";
import { count, moment, plural, real, versionRange } from "./format.js";
import { stateLabel } from "./states.js";
import { figureColumns } from "./summaries.js";

/** Two sources may number their tasks alike, so the source is part of the address. */
export const taskLink = (name, { task_id, source }) => link([name, "task"], { task_id, source });

const epoch = ({ episode }) => (episode?.evaluation ? "evaluation" : count(episode?.epoch));

/** An experiment names a task by its buffer and position. */
function origin(task_id) {
  const [, tasks, position] = task_id.match(/^(.*):(\d+)$/) ?? [];
  return tasks && button(`Open it in ${tasks}`, link([tasks, "items", position]));
}

function groupTable(name, { groups, is_experiment }, task) {
  const label = ({ group }) => h("a", { href: link([name, "groups", group], task) }, `#${group}`);
  const columns = [
    ["Group", "name", label],
    !task.source && groups.some((one) => one.source) && ["Source", "name", (one) => oneLine(one.source)],
    is_experiment && ["Epoch", "number", epoch],
    ["Version", "number", (one) => versionRange(one.versions).split(" ")[1]],
    ["State", "plain", (one) => one.states.map((state) => stateLabel(...state))],
    ...figureColumns(groups),
    ["Written", "number", (one) => h("span.faint", moment(one.written_at))],
  ];
  return columnTable(columns, groups);
}

/** The prompt of one of its items, or else the messages before the model's first. */
async function question(name, position, signal) {
  const [{ parts }] = (await get([name, "items", position], {}, signal)).items;
  const blocks = parts.messages?.blocks ?? [];
  const answer = blocks.findIndex((block) => block.label.startsWith("assistant"));
  const opening = answer < 0 ? blocks : blocks.slice(0, answer);
  const text = opening.length ? { blocks: opening } : parts.prompt;
  const options = { whole: "rollq query --full prints the rest.", carried: {} };
  return text && h("div.card", section("prompt", `of item ${position}`, textView(text, options)));
}

export function taskPage(name) {
  const content = h("div.detail");
  function update({ task_id, source }, signal) {
    const task = { task_id, source };
    const [badges, progress, prompt, groups] = ["span.heading", "span.scanning", "div", "div"].map((one) =>
      h(one),
    );
    const change = (changes) => ({ href: link([name], { ...task, ...changes }) });
    const chart = rewardChart(change, (data) => plural(data.runs, "run"));
    let asked = false;
    const trouble = poll(3000, signal, async () => {
      const data = await get([name, "task"], task, signal, (share) => fill(progress, scanningText(share)));
      fill(progress);
      const { group_count, mean_reward } = data;
      refill(
        badges,
        badgeList([
          source,
          plural(group_count, "group"),
          mean_reward != null && `mean reward ${real(mean_reward)}`,
          data.cut && "only its latest experiences are counted",
          group_count > data.groups.length && `the latest ${count(data.groups.length)} are listed`,
        ]),
        data.is_experiment && origin(task_id),
      );
      chart.show(data);
      refill(groups, group_count ? groupTable(name, data, task) : empty("Nothing of this task is stored"));
      if (asked || !group_count) return;
      prompt.replaceWith((await question(name, data.sample, signal)) ?? prompt);
      asked = true;
    });
    prompt.hidden = true;
    const heading = [
      h("h1", `Task ${task_id ?? ""}`),
      badges,
      button("Its experiences", change().href),
      progress,
    ];
    fill(
      content,
      trouble,
      h("div.title", h("div.heading", heading)),
      h(
        "div.stack",
        h("div.side-by-side.task-top", chart.content, prompt),
        h("section.card.summary", groups),
      ),
    );
  }
  return { content, update };
}
