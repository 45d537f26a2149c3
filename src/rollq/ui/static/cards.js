// The card of one run: its steps in order, each with its text or tokens and its fields.

import { link } from "./api.js";
import { forkNote, turnsOf } from "./branches.js";
import { failure, h, marked } from "./dom.js";
import { bytes, count, many, plural, real, signed, words } from "./format.js";
import { reward, stateLabel } from "./states.js";
import { tokenView } from "./tokens.js";

const PAIR = ["chosen", "rejected"];

export function textView({ blocks, cut }, { whole, carried }) {
  const block = ({ label, text, call }) =>
    h(
      "div.block",
      { "data-label": label, "data-call": call },
      label && h("span.label", label),
      h("div.text", marked(text, carried.contains)),
    );
  const notice = ["Cut short here. ", whole];
  return [h("div.blocks", blocks.map(block)), cut && h("p.faint", notice)];
}

export function section(title, remark, ...content) {
  return h(
    "section.part",
    { "data-part": title },
    h("h3", title, remark && h("span.faint", remark)),
    content,
  );
}

/** A section that is folded away, and whose content is not made before it is opened. */
function folded(title, make) {
  const ontoggle = () => details.children.length === 1 && details.append(h("div", make()));
  const details = h("details", { ontoggle }, h("summary", title));
  return details;
}

const terms = (pairs) =>
  h(
    "dl",
    pairs.map(([term, value]) => [h("dt", term), h("dd", value)]),
  );

function record(item) {
  const facts = {
    uid: item.parts.task ? "" : item.uid,
    priority: real(item.priority),
    attempts: count(item.attempts),
    size: `${bytes(item.size)}, stored in ${bytes(item.stored)}`,
    written: new Date(item.written_at * 1000).toLocaleString(),
  };
  return terms(Object.entries(facts).filter(([, value]) => value !== ""));
}

function fields(item, colourBy) {
  const value = ({ name, text, cut }) => {
    if (!Object.hasOwn(item.per_token, name)) return [text, cut && "…"];
    const { low, high } = item.per_token[name];
    return h(
      "a",
      { href: colourBy(name), title: "Colour the tokens" },
      `per token, ${real(low)} to ${real(high)}`,
    );
  };
  const term = ({ name, late }) => [name, late && h("span.badge", { title: "Set after the write" }, "late")];
  return (
    item.fields.length > 0 &&
    section("fields", null, terms(item.fields.map((one) => [term(one), value(one)])))
  );
}

/** What may change while the page is open. */
export function standing(item) {
  return [stateLabel(item.state, item.drop_reason), h("span.faint", plural(item.uses, "use"))];
}

function score({ reward: value, difference, counted }, { write }) {
  let remark = h("span.faint", counted === false && Number.isFinite(value) ? "not in the mean" : "reward");
  if (difference != null)
    remark = h("span.faint", { "data-sign": Math.sign(difference) }, `${signed(difference)} vs mean`);
  return value != null && h("div.score", reward(value, write), remark);
}

function stepHeader(item, alone, { name, carried, write, nouns }) {
  const experience = "prompt" in item.lengths;
  const facts = [
    experience && alone && item.run != null && `${nouns.run} ${item.run}`,
    experience && (item.step || !alone) && `${nouns.step} ${item.step}`,
    item.episode && turnsOf(item.episode),
    experience && `version ${item.model_version}`,
    !alone && item.reward != null && `reward ${write(item.reward)}`,
    item.advantage != null && `advantage ${signed(item.advantage)}`,
  ];
  return h(
    "div",
    h(
      "div.heading",
      h("a", { href: link([name, "items", item.position], carried) }, `#${item.position}`),
      h("span.standing", { "data-position": item.position }, standing(item)),
    ),
    h(
      "span.faint",
      facts
        .filter(Boolean)
        .map((fact) => fact.replace(" ", "\u00a0"))
        .join(" · "),
    ),
    item.truncate_status && h("span.badge", item.truncate_status),
  );
}

function stepBody(item, options) {
  const { name, asTokens, colours, colourBy, promptIsShared, signal } = options;
  const tokens = (part) => tokenView(name, item.position, part, colours, signal);
  // A prompt seldom has colours, so its tokens are folded away if its text is on the page.
  const promptIsText = promptIsShared || "prompt" in item.parts;
  const show = (part) => {
    const [text, length] = [item.parts[part], item.lengths[part]];
    const size = length != null && plural(length, "token");
    const byTokens = asTokens ? !(part === "prompt" && promptIsText) : item.only_ids.includes(part);
    if (byTokens && length) return section(part, size, tokens(part));
    const remark = text?.continued
      ? item.fork
        ? `since branch ${item.fork.parent}`
        : "since the step before"
      : size;
    return (
      text?.blocks.some((one) => one.text || one.label) && section(part, remark, textView(text, options))
    );
  };
  const conversation = item.parts.messages;
  return [
    item.error && failure({ message: item.error }),
    forkNote(item),
    show("task"),
    show("prompt"),
    !asTokens && show("messages"),
    show("response"),
    PAIR.some((part) => item.parts[part] || item.lengths[part]) && h("div.pair", PAIR.map(show)),
    fields(item, colourBy),
    h(
      "footer",
      asTokens && promptIsText && folded(plural(item.lengths.prompt, "prompt token"), () => tokens("prompt")),
      asTokens &&
        conversation?.blocks.length > 0 &&
        folded("messages", () => textView(conversation, options)),
      Object.entries(item.extras).map(([title, text]) => folded(words(title), () => textView(text, options))),
      folded("record", () => record(item)),
    ),
  ];
}

/** `items` are those of the run's steps that are on this page. */
export function runCard(run, items, options) {
  if (options.singleSteps && items.length) {
    return h(
      "article.card.member",
      h("header", stepHeader(items[0], true, options), score(run, options)),
      stepBody(items[0], options),
    );
  }
  const { nouns } = options;
  const title = h(
    "div",
    h("strong.run", `${nouns.run} ${run.number}`),
    h("div.faint", plural(run.steps, nouns.step)),
  );
  const step = (item) =>
    h("section.step", h("header", stepHeader(item, false, options)), stepBody(item, options));
  const steps = items.length
    ? items.map(step)
    : h("p.faint", `It has ended before these ${many(nouns.step)}.`);
  return h("article.card.member", h("header", title, score(run, options)), steps);
}
