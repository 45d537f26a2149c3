// Building the page. Strings only ever become text nodes, so a rollout cannot become markup.

// Control characters other than tabs and line ends, and the marks that reorder the text around them.
const HIDDEN = /[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

function spellOut(character) {
  return `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
}

// The `data-focus` of a control that was replaced while it had the focus. Its successor takes that over.
let orphanedFocus = null;
for (const event of ["focusin", "pointerdown"]) addEventListener(event, () => (orphanedFocus = null));

function replaceChildren(element, children) {
  if (element.contains(document.activeElement)) orphanedFocus = document.activeElement.dataset.focus;
  element.replaceChildren(...children);
  if (!orphanedFocus || !element.isConnected) return;
  element.querySelector(`[data-focus="${CSS.escape(orphanedFocus)}"]`)?.focus({ preventScroll: true });
}

/** Replace an element's children. Lists are flattened; null, undefined and false are left out. */
export function fill(element, ...children) {
  const present = children.flat(Infinity).filter((child) => child != null && child !== false);
  replaceChildren(
    element,
    present.map((child) => (child instanceof Node ? child : String(child).replace(HIDDEN, spellOut))),
  );
  return element;
}

function build(create, selector, children) {
  const [tag, ...classes] = selector.split(".");
  const element = create(tag);
  if (classes.length) element.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    // The content security policy forbids the style attribute, but not the style object.
    else if (name === "style") Object.entries(value).forEach((pair) => element.style.setProperty(...pair));
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  return fill(element, children);
}

/** An element, as in h("a.button", { href }, "text"). The attributes are optional. */
export function h(selector, ...children) {
  return build((tag) => document.createElement(tag), selector, children);
}

export function svg(selector, ...children) {
  return build((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag), selector, children);
}

/** Give `element` the children of `fresh`, replacing only what differs. */
function patch(element, fresh) {
  const [old, wanted] = [[...element.childNodes], [...fresh.childNodes]];
  const alike = (node, index) => node.cloneNode().isEqualNode(wanted[index].cloneNode());
  if (old.length === wanted.length && old.every(alike))
    old.forEach((node, index) => patch(node, wanted[index]));
  else replaceChildren(element, wanted);
}

/** Like `fill`, but what has not changed stays, so that polling loses no selection, and no click under way. */
export function refill(element, ...children) {
  patch(element, fill(element.cloneNode(), children));
}

export function empty(title, ...hint) {
  return h("div.empty", h("strong", title), hint.length > 0 && h("p", hint));
}

export function failure(error) {
  return h("div.note.error", { role: "alert" }, error.message);
}

/** Give a link an address, or disable it. It stays focusable, for whoever has pressed Enter to the last page. */
export function point(anchor, href) {
  if (href) anchor.setAttribute("href", href);
  else anchor.removeAttribute("href");
  anchor.ariaDisabled = href ? null : "true";
  return anchor;
}

/** A link that looks like a button, and is disabled without an address. */
export function button(label, href, attributes = {}) {
  return point(h("a.button", { role: "link", tabindex: 0, "data-focus": label, ...attributes }, label), href);
}

/** The text, with what a search looked for marked. */
export function marked(text, wanted) {
  if (!wanted) return text;
  const pattern = new RegExp(`(${wanted.replace(/[$()*+.?[\\\]^{|}]/g, "\\$&")})`, "iu");
  return text.split(pattern).map((piece, index) => (index % 2 ? h("mark", piece) : piece));
}

/** A table of `things`. Each column is its header, its class, and what makes its cell. */
export function columnTable(columns, things, rowAttributes = () => ({})) {
  const present = columns.filter(Boolean);
  const cells = (thing) => present.map(([, style, cell]) => h(`td.${style}`, cell(thing)));
  return h(
    "table",
    h(
      "thead",
      h(
        "tr",
        present.map(([label, style]) => h(`th.${style}`, label)),
      ),
    ),
    h(
      "tbody",
      things.map((thing) => h("tr", rowAttributes(thing), cells(thing))),
    ),
  );
}

export const badgeList = (texts) => texts.filter(Boolean).map((text) => h("span.badge", text));

/** The beginning of a text, on one line. Cutting it at the edge would lose the beginning of Arabic or Hebrew. */
export const oneLine = (text) => h("span.one-line", { dir: "auto" }, text);
