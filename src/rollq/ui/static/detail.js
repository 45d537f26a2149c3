// One item, or the members of a group side by side.

import { get, link, load } from "./api.js";
import { button, failure, h } from "./dom.js";
import { bytes, count, plural, real, words } from "./format.js";
import { reward } from "./list.js";
import { stateLabel } from "./states.js";
import { tokenLegend, tokenView } from "./tokens.js";

const OPENINGS = ["prompt", "messages"];
const PAIR = ["chosen", "rejected"];

function textView({ blocks, cut }, whole) {
  const block = ({ label, text }) =>
    h("div.block", { "data-label": label }, label && h("span.label", label), h("div.text", text));
  const notice = ["Cut short here. ", whole];
  return [h("div.blocks", blocks.map(block)), cut && h("p.faint", notice)];
}

function section(title, length, ...content) {
  const heading = h("h3", title, length != null && h("span.faint", plural(length, "token")));
  return h("section.part", { "data-part": title }, heading, content);
}

/** A section that is folded away, and whose content is not made before it is opened. */
function folded(title, make) {
  const ontoggle = () => details.children.length === 1 && details.append(h("div", make()));
  const details = h("details", { ontoggle }, h("summary", title));
  return details;
}

/** Take the prompt and the first messages that all members share out of each, to show them once. */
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

function cardHeader(name, item, mean) {
  const difference = Number.isFinite(item.reward) && Number.isFinite(mean) ? item.reward - mean : null;
  const experience = "prompt" in item.lengths;
  const facts = [
    experience && item.run != null && `run ${item.run}`,
    experience && item.step && `step ${item.step}`,
    experience && `version ${item.model_version}`,
    plural(item.uses, "use"),
    item.reward_was_late && "late reward",
  ];
  return h(
    "header",
    h(
      "div",
      h(
        "div.heading",
        h("a", { href: link([name, "items", item.position]) }, `#${item.position}`),
        stateLabel(item.state, item.drop_reason),
      ),
      h("span.faint", facts.filter(Boolean).join(" · ")),
      item.truncate_status && h("span.badge", item.truncate_status),
    ),
    item.reward != null &&
      h(
        "div.score",
        reward(item.reward),
        difference === null
          ? h("span.faint", "reward")
          : h(
              "span.faint",
              { "data-sign": Math.sign(difference) },
              `${difference > 0 ? "+" : ""}${real(difference)} vs mean`,
            ),
      ),
  );
}

function record(item) {
  const facts = {
    uid: item.parts.task ? "" : item.uid,
    priority: real(item.priority),
    attempts: count(item.attempts),
    size: `${bytes(item.size)}, stored in ${bytes(item.stored)}`,
    written: new Date(item.written_at * 1000).toLocaleString(),
  };
  return h(
    "dl",
    Object.entries(facts).map(([term, value]) => value !== "" && [h("dt", term), h("dd", value)]),
  );
}

function card(name, item, { asTokens, mean, whole, promptIsShared, signal }) {
  const tokens = (part) => tokenView(name, item.position, part, signal);
  // A prompt has no colours, so its tokens are folded away if its text is on the page.
  const promptIsText = promptIsShared || "prompt" in item.parts;
  const show = (part) => {
    const [text, length] = [item.parts[part], item.lengths[part]];
    if (asTokens && length && !(part === "prompt" && promptIsText))
      return section(part, length, tokens(part));
    return text?.blocks.length > 0 && section(part, length, textView(text, whole));
  };
  const conversation = item.parts.messages;
  return h(
    "article.card.member",
    cardHeader(name, item, mean),
    item.error && failure({ message: item.error }),
    show("task"),
    show("prompt"),
    !asTokens && show("messages"),
    show("response"),
    PAIR.some((part) => item.parts[part] || item.lengths[part]) && h("div.pair", PAIR.map(show)),
    h(
      "footer",
      asTokens && promptIsText && folded(plural(item.lengths.prompt, "prompt token"), () => tokens("prompt")),
      asTokens && conversation?.blocks.length > 0 && folded("messages", () => textView(conversation, whole)),
      Object.entries(item.extras).map(([title, text]) => folded(words(title), () => textView(text, whole))),
      folded("record", () => record(item)),
    ),
  );
}

function groupHeading(steps, parameters, { items, size, page_size, mean_reward }) {
  const start = Number(parameters.start ?? 0);
  const go = (label, to) =>
    button(label, to >= 0 && to < size && link(steps, { ...parameters, start: to || null }));
  return [
    h("h1", items[0].task_id ? `Task ${items[0].task_id}` : `Group ${items[0].group}`),
    h("span.badge", plural(size, "experience")),
    mean_reward != null && h("span.badge", `mean reward ${real(mean_reward)}`),
    size > page_size && [
      go("‹ Previous", start - page_size),
      `${start + 1}–${start + items.length}`,
      go("Next ›", start + page_size),
    ],
  ];
}

function itemHeading(name, { view }, item) {
  const go = (label, to) => button(label, to >= 1 && link([name, "items", to], { view }));
  return [
    h("h1", `${item.parts.task ? "Task" : "Item"} ${item.position}`),
    go("‹ Previous", item.position - 1),
    go("Next ›", item.position + 1),
    !item.parts.task &&
      button(
        item.task_id ? `Group of task ${item.task_id}` : "Its group",
        link([name, "groups", item.group], { view }),
      ),
  ];
}

function render(steps, parameters, data, signal) {
  const [name, kind] = steps;
  const { items, tokenizer } = data;
  const hasTokens = items.some((item) => "prompt" in item.lengths);
  const hasText = items.some((item) => Object.keys(item.parts).length);
  const asTokens = hasTokens && (parameters.view ? parameters.view === "tokens" : tokenizer || !hasText);
  const whole = kind === "groups" ? "An item's own page shows more." : "rollq query --full prints the rest.";
  const shared = Object.entries(takeShared(items));
  const choice = (label, view) =>
    button(label, link(steps, { ...parameters, view }), {
      "aria-current": asTokens === (view === "tokens") && "true",
    });
  return [
    h(
      "div.title",
      h(
        "div.heading",
        kind === "groups" ? groupHeading(steps, parameters, data) : itemHeading(name, parameters, items[0]),
      ),
      hasTokens &&
        h(
          "div.heading",
          asTokens && tokenLegend(),
          h("nav.switch", choice("Text", "text"), choice("Tokens", "tokens")),
        ),
    ),
    h(
      "div.stack",
      hasTokens &&
        !tokenizer &&
        (asTokens || !hasText) &&
        h("div.note", "Start the viewer with ", h("code", "--tokenizer"), " to read token ids as text."),
      shared.length > 0 &&
        h(
          "div.card.shared",
          shared.map(([part, text]) => section(`shared ${part}`, null, textView(text, whole))),
        ),
      h(
        "div.members",
        items.map((item) =>
          card(name, item, {
            asTokens,
            mean: data.mean_reward,
            whole,
            promptIsShared: shared.length > 0,
            signal,
          }),
        ),
      ),
    ),
  ];
}

export function detailPage(...steps) {
  const content = h("div");
  return {
    content,
    update(parameters, signal) {
      load(content, get(steps, { start: parameters.start }, signal), signal, (data) =>
        render(steps, parameters, data, signal),
      );
    },
  };
}
