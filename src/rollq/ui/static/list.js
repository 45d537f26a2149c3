// The filterable, paged list of a buffer's items. Its rows stay where they are, but what they say is current.

import { get, link, load, poll, scanningText } from "./api.js";
import { batchBanner } from "./batch.js";
import { button, empty, fill, h, point, refill } from "./dom.js";
import { filterForm, searchOf } from "./filters.js";
import { count, plural } from "./format.js";
import { table } from "./rows.js";

const PAGES = ["Newest", "‹ Newer", "Older ›", "Oldest"];
const SORTED_PAGES = ["First", "‹ Previous", "Next ›", "Last"];
const REMEMBERED_VISITS = 100;

export function itemList(name, currentStats, alive) {
  const { kind } = currentStats().config;
  const [matches, clear, progress, banner, rows, troubles] = [
    ...["span.matches", "span", "span.scanning"],
    ...["div", "div.rows", "div"],
  ].map((one) => h(one));
  let search = {};
  let places = [];
  let reload;
  // The page that each visit had, so that Back shows the same rows whatever has been written or read since.
  const visits = new Map();

  const address = (changes) => link([name], { ...search, ...form.read(), ...changes });
  const form = filterForm(currentStats(), () => (location.hash = address()));
  // A click on a link also ends the typing of a filter, so its address is settled only then.
  const change = (changes) => ({
    href: address(changes),
    onclick: (event) => event.currentTarget.setAttribute("href", address(changes)),
  });
  const pager = PAGES.map((label, index) =>
    button(label, null, { onclick: () => places[index] && point(pager[index], address(places[index])) }),
  );
  const offer = h("button.news", { hidden: true, onclick: () => reload() });

  function showPager() {
    (search.sort ? SORTED_PAGES : PAGES).forEach((label, index) => {
      refill(pager[index], label);
      point(pager[index], places[index] && link([name], { ...search, ...places[index] }));
    });
  }

  function showRows(items, filtered) {
    form.suggest(
      [
        ...new Set([...currentStats().sources.map((one) => one.name), ...items.map((one) => one.source)]),
      ].filter(Boolean),
    );
    if (items.length) return table(name, kind, items, search, change);
    if (filtered) return empty("Nothing matches these filters");
    return empty(currentStats().written ? "Nothing is stored here" : "Nothing has been written yet");
  }

  /** Counting may scan the buffer, so the rows never wait for it. */
  function countMatches(filters, signal) {
    if (!Object.keys(filters).length) {
      return poll(200, signal, () =>
        refill(matches, `${count(currentStats().written - currentStats().deleted)} stored`),
      );
    }
    fill(matches, "counting…");
    return poll(1000, signal, async () => {
      let scanned = false;
      const scanning = (share) => {
        scanned = true;
        refill(matches, `counting: ${scanningText(share)}`);
      };
      const number = await get([name, "count"], filters, signal, scanning).catch(() => null);
      if (signal.aborted) return;
      // A scan is repeated only now and then, so it says how old it is.
      const time = scanned ? ` at ${new Date().toLocaleTimeString()}` : "";
      refill(matches, number != null && `${count(number)} matching${time}`);
    });
  }

  /** Bring the rows' cells up to date, and offer new rows. Rows that moved by themselves could not be read. */
  function watch(items, filters, newFrom, signal) {
    const filtered = Object.keys(filters).length > 0;
    async function countNew() {
      if (newFrom == null || currentStats().written < newFrom) return 0;
      if (!filtered && items.length)
        return currentStats().written - Math.max(newFrom - 1, currentStats().deleted);
      const position_min = Math.max(newFrom, filters.position_min ?? 0);
      return get([name, "count"], { ...filters, position_min }, signal);
    }
    let [fresh, outdated] = [0, false];
    function showOffer() {
      refill(offer, fresh > 0 ? `Show ${plural(fresh, "new item")}` : "Refresh the list");
      offer.hidden = !(fresh > 0 || outdated);
    }
    const news = poll(1000, signal, async () => {
      fresh = await countNew();
      if (fresh > 0 && !items.length) reload();
      else showOffer();
    });
    if (!items.length) return news;
    const states = poll(1000, signal, async () => {
      const found = await get([name, "states"], { rows: items.map((one) => one.position).join() }, signal);
      const stored = new Map(found.items.map((one) => [one.position, one]));
      const gone = { state: "deleted", drop_reason: null };
      const now = items.map((one) => ({ ...one, ...(stored.get(one.position) ?? gone) }));
      outdated = now.some((one) => one.state === "deleted" || one.state !== (filters.state ?? one.state));
      showOffer();
      refill(rows, showRows(now, filtered));
    });
    return [news, states];
  }

  function update(parameters, asking, visit) {
    const again = new AbortController();
    const signal = AbortSignal.any([alive, asking, again.signal]);
    reload = () => {
      again.abort();
      visits.delete(visit);
      update(parameters, asking, visit);
    };
    search = searchOf(parameters);
    const { sort, ...filters } = search;
    const filtered = Object.keys(filters).length > 0;
    form.write(filters);
    offer.hidden = true;
    fill(progress);
    fill(clear, filtered && h("a", { href: link([name], { sort }) }, "Clear filters"));
    fill(banner, filters.batch && filters.consumer && batchBanner(name, search, change, signal));
    fill(troubles, countMatches(filters, signal));
    async function ask() {
      if (!visits.has(visit)) {
        const { written } = currentStats();
        const scanning = (share) => fill(progress, scanningText(share));
        visits.set(visit, { ...(await get([name, "items"], parameters, signal, scanning)), written });
        if (visits.size > REMEMBERED_VISITS) visits.delete(visits.keys().next().value);
      }
      return visits.get(visit);
    }
    load(rows, signal, ask, ({ items, pages, written }) => {
      fill(progress);
      places = pages;
      showPager();
      // New items would come at the top of the first page, or under a sort anywhere.
      const newFrom = 1 + (items.length && sort ? written : (items[0]?.position ?? 0));
      troubles.append(...[watch(items, filters, pages[0] ? null : newFrom, signal)].flat());
      return showRows(items, filtered);
    });
  }

  const title = h("h2", kind === "task" ? "Tasks" : "Experiences");
  const heading = h("div.heading", title, matches, clear, offer, progress, h("nav.pager", pager));
  // The rows say why they are missing, and the page says when the service is, so these need not as well.
  troubles.hidden = true;
  return { content: h("section.card.list", heading, form.content, banner, rows, troubles), update, change };
}
