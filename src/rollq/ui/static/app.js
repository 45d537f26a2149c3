// Chooses the page from the address.

import { link } from "./api.js";
import { bufferPage } from "./buffer.js";
import { detailPage } from "./detail.js";
import { empty, fill, h } from "./dom.js";
import { overviewPage } from "./overview.js";

const DETAILS = new Map([
  ["items", "item"],
  ["groups", "group"],
]);
const main = document.querySelector("main");
let current = null;

/** A page has its `content`, and `update` to show the address's parameters. */
function open([name, section, position], signal) {
  if (!name) return overviewPage(signal);
  if (!section) return bufferPage(name, signal);
  if (DETAILS.has(section) && position) return detailPage(name, section, position);
  return { content: empty("There is no such page") };
}

function navigate() {
  const [, path, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)/);
  if (current?.path !== path) {
    current?.leave.abort();
    const steps = path.split("/");
    const [name, section, position] = steps;
    const detail = DETAILS.has(section) && `${DETAILS.get(section)} ${position}`;
    const leave = new AbortController();
    current = { path, leave, page: open(steps, leave.signal) };
    fill(main, current.page.content);
    fill(
      document.querySelector("#trail"),
      name && h("a", { href: link([name]) }, name),
      detail && h("span", detail),
    );
    document.title = [detail, name, "rollq"].filter(Boolean).join(" · ");
    scrollTo(0, 0);
  }
  current.asking?.abort();
  current.asking = new AbortController();
  current.page.update?.(Object.fromEntries(new URLSearchParams(query)), current.asking.signal);
}

addEventListener("hashchange", navigate);
navigate();
