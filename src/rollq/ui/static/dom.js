// Building the page. Strings only ever become text nodes, so a rollout cannot become markup.

// Control characters other than tabs and line ends, and the marks that reorder the text around them.
const HIDDEN = /[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

function spellOut(character) {
  return `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
}

/** Replace an element's children. Lists are flattened; null, undefined and false are left out. */
export function fill(element, ...children) {
  const present = children.flat(Infinity).filter((child) => child != null && child !== false);
  element.replaceChildren(
    ...present.map((child) => (child instanceof Node ? child : String(child).replace(HIDDEN, spellOut))),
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

/** Like `fill`, but leaves the element alone if nothing changed, so that polling keeps a selection or focus. */
export function refill(element, ...children) {
  const fresh = fill(element.cloneNode(), children);
  if (!fresh.isEqualNode(element)) element.replaceChildren(...fresh.childNodes);
}

export function empty(title, ...hint) {
  return h("div.empty", h("strong", title), hint.length > 0 && h("p", hint));
}

export function failure(error) {
  return h("div.note.error", { role: "alert" }, error.message);
}

/** A link that looks like a button, and is disabled without an address. */
export function button(label, href, attributes = {}) {
  return h("a.button", { href: href || null, "aria-disabled": !href && "true", ...attributes }, label);
}
