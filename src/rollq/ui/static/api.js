// Addresses, and asking the server.

import { failure, fill, h, refill } from "./dom.js";

function address(steps, parameters) {
  const given = Object.entries(parameters).filter(([, value]) => value != null && value !== "");
  const path = steps.map((step) => `/${encodeURIComponent(step)}`).join("");
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

/** The address of a page. Everything that the page shows is in it, so it can be bookmarked. */
export const link = (steps, parameters = {}) => `#${address(steps, parameters)}`;

export async function get(steps, parameters, signal) {
  let response;
  try {
    response = await fetch(`/api/buffers${address(steps, parameters)}`, { signal });
  } catch {
    throw new Error("The viewer does not answer. Is rollq ui still running?");
  }
  if (response.ok) return response.json();
  const problem = await response.json().catch(() => ({ message: response.statusText }));
  throw new Error(problem.message);
}

/** Fill an element with what `render` makes of an answer, or with the reason why there is none. */
export async function load(element, answer, signal, render) {
  element.setAttribute("aria-busy", "true");
  const content = await answer.then(render).catch(failure);
  if (signal.aborted) return;
  element.removeAttribute("aria-busy");
  fill(element, content);
}

/** Run `step` now and then again, while the tab is visible. Returns an element that shows its failures. */
export function poll(milliseconds, signal, step) {
  const trouble = h("div.trouble");
  async function run() {
    const start = performance.now();
    try {
      if (!document.hidden) await step();
      refill(trouble);
    } catch (error) {
      refill(trouble, failure({ message: `Still trying: ${error.message}` }));
    }
    // A slow question is asked less often, so that an open tab never keeps a worker busy.
    const pause = Math.max(milliseconds, Math.min(5 * (performance.now() - start), 5 * milliseconds));
    setTimeout(() => signal.aborted || run(), document.hidden ? 500 : pause);
  }
  run();
  return trouble;
}
