import { showCurves } from "./curves.js";
import { byId, card, element, get, isNews, table } from "./page.js";
import { showRollouts } from "./rollouts.js";
import { showTimeline } from "./timeline.js";

const REFRESH_MS = 3000;
const VIEWS = { curves: showCurves, timeline: showTimeline, rollouts: showRollouts, health: () => {} };

function showSummary(run) {
  const detail = run.state !== "failed" && run.detail ? `, ${run.detail}` : "";
  byId("state").textContent = `Step ${run.step}${run.steps ? ` of ${run.steps}` : ""}: ${run.state}${detail}`;
  const warnings = run.state === "failed" ? [run.detail, ...run.warnings] : run.warnings;
  byId("warnings").replaceChildren(...warnings.map((text) => element("p", {}, text)));
  const counts = (object) => Object.entries(object).map(([name, count]) => [name.replaceAll("_", " "), count]);
  const wide = (made) => Object.assign(made, { className: "card wide" });
  byId("reports").replaceChildren(
    card("Services", table(["Name", "Address", "Health"], run.services.map((each) => [each.name, each.address, each.health]))),
    card("Queues", table(["Queue", "Depth"], counts(run.queues))),
    card("Tables", table(["Table", "Groups", "Unread"], Object.entries(run.tables).map(([name, t]) => [name, t.groups, t.unread]))),
    card("Drops", table(["Reason", "Count"], counts(run.drops))),
    wide(card("Latest drops", table(["Step", "Reason", "Detail"], run.latest_drops))),
    wide(card("Latest dead letters", table(["Entry", "Reason"], run.latest_dead_letters))),
  );
}

async function draw(names) {
  const name = Object.hasOwn(VIEWS, location.hash.slice(1)) ? location.hash.slice(1) : "curves";
  for (const section of document.querySelectorAll("section")) section.hidden = section.dataset.view !== name;
  for (const tab of document.querySelectorAll("nav a")) tab.setAttribute("aria-current", tab.hash === `#${name}`);
  const run = byId("run").selectedIndex;
  try {
    const [summary] = await Promise.all([get(`/${run}/summary`), VIEWS[name](run, names)]);
    if (isNews("summary", summary)) showSummary(summary);
    byId("problem").replaceChildren();
  } catch (error) {
    byId("problem").replaceChildren(element("p", {}, `This is not up to date: ${error.message}`));
  }
}

const names = await get("");
byId("run").append(...names.map((name) => element("option", {}, name)));

// One drawing at a time, so that a slow answer never replaces a newer one.
let [drawing, wanted] = [false, false];
async function refresh() {
  wanted = true;
  if (drawing) return;
  for (drawing = true; wanted; await draw(names)) wanted = false;
  drawing = false;
}
for (const event of ["hashchange", "input", "navigate", "resize"]) addEventListener(event, refresh);
setInterval(() => document.hidden || refresh(), REFRESH_MS);
refresh();
