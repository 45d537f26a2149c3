// Chooses the page from the address, and keeps the reader's place across Back and Forward.

import { link } from "./api.js";
import { bufferPage } from "./buffer.js";
import { detailPage } from "./detail.js";
import { empty, fill, h } from "./dom.js";
import { searchOf } from "./filters.js";
import { historyPage } from "./history.js";
import { overviewPage } from "./overview.js";
import { taskPage } from "./task.js";

const DETAILS = new Map([
  ["items", "item"],
  ["groups", "group"],
]);
const main = document.querySelector("main");
// How far each address was scrolled when it was left.
const scrolls = new Map();
let current = null;
// A buffer's page is kept while its items are looked at, so that the way back leads to the very same rows.
let kept = null;

/** A page has its `content`, and `update` to show the address's parameters on a visit. */
function open(path) {
  const [name, section, position] = path.split("/");
  const leave = new AbortController();
  let page = { content: empty("There is no such page") };
  if (!name) page = overviewPage(leave.signal);
  else if (!section) page = bufferPage(name, leave.signal);
  else if (section === "history") page = historyPage(name, leave.signal);
  else if (section === "task") page = taskPage(name);
  else if (DETAILS.has(section) && position) page = detailPage(name, section, position);
  return { path, page, leave };
}

function close(view) {
  view?.leave.abort();
  view?.asking.abort();
}

function showTrail([name, section, position], parameters) {
  let detail = DETAILS.has(section) && `${DETAILS.get(section)} ${position}`;
  if (section === "task") detail = `task ${parameters.task_id ?? ""}`;
  if (section === "history") detail = section;
  const href = link([name], kept?.parameters ?? searchOf(parameters));
  fill(document.querySelector("#trail"), name && h("a", { href }, name), detail && h("span", detail));
  document.title = [detail, name, "rollq"].filter(Boolean).join(" · ");
}

function scrollBack(top) {
  // The room is there at once, though the content may still be loading.
  main.style.minHeight = top ? `${top + innerHeight - main.offsetTop}px` : "";
  scrollTo(0, top);
}

function navigate() {
  const [, path, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)/);
  const parameters = Object.fromEntries(new URLSearchParams(query));
  const [steps, address] = [path.split("/"), link(path.split("/"), parameters)];
  const moved = current?.path !== path;
  if (current) scrolls.set(current.address, scrollY);
  if (moved) {
    if (current !== kept) close(current);
    if (kept && kept.path !== steps[0]) kept = void close(kept);
    current = kept?.path === path ? kept : open(path);
    if (steps.length === 1 && path) kept = current;
    fill(main, current.page.content);
  }
  const returned = moved && current.address === address && (history.state ?? current.visit) === current.visit;
  // Only an entry of the history that has been shown before has a state.
  if (returned || history.state) scrollBack(scrolls.get(address) ?? 0);
  else if (moved) scrollBack(0);
  // The state names the visit, by which a list finds the rows that it had then.
  history.replaceState(history.state ?? (returned ? current.visit : Math.random()), "");
  if (!returned) {
    current.asking?.abort();
    Object.assign(current, { address, parameters, visit: history.state, asking: new AbortController() });
    current.page.update?.(parameters, current.asking.signal, current.visit);
  }
  showTrail(steps, parameters);
}

history.scrollRestoration = "manual";
addEventListener("hashchange", navigate);
navigate();
