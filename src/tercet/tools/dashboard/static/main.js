// Follows the chosen run, and draws the view that the address names.
import { address, go, hashWith } from "./address.js";
import { showCurves } from "./curves.js";
import { showHealth, showSummary } from "./health.js";
import { byId, element, get, show, showText } from "./page.js";
import { showRollouts } from "./rollouts.js";
import { showTimeline } from "./timeline.js";

const REFRESH_MS = 3000;
const VIEWS = { curves: showCurves, timeline: showTimeline, rollouts: showRollouts, health: showHealth };
const OF_ONE_RUN = { page: null, until: null, group: null }; // these mean something else in another run

// The chosen run: its `name`, its `place` among all the `names`, and its `summary`, which is null if there is none.
let run = null;
const ids = new Map(); // of the run that each folder held when it was last seen
const problems = new Map();

// Returns a function that asks for `work` to be done. One runs at a time, so a slow answer never replaces a newer one.
function oneAtATime(work) {
  let isWorking = false;
  let isWanted = false;
  return async () => {
    isWanted = true;
    if (isWorking) return;
    isWorking = true;
    while (isWanted) {
      isWanted = false;
      try {
        await work();
        problems.delete(work);
      } catch (error) {
        problems.set(work, error.message);
      }
      const [problem] = problems.values();
      show(byId("problem"), [problem], () => (problem ? element("p", {}, `This is not up to date. ${problem}`) : []));
    }
    isWorking = false;
  };
}

const chosenName = (names) => address().query.get("run") ?? names[0];

const follow = oneAtATime(async () => {
  const names = await get("");
  const name = chosenName(names);
  const place = names.indexOf(name);
  const summary = place < 0 ? null : await get(`/${place}/summary`);
  run = { names, name, place, summary };
  if (name === chosenName(names)) {
    const isReplaced = summary && ids.has(name) && ids.get(name) !== summary.id;
    if (summary) ids.set(name, summary.id);
    // The name goes into the address at once, so that a link means this run on any dashboard.
    go({ run: name, ...(isReplaced ? OF_ONE_RUN : {}) }, { replace: true });
  }
});

const draw = oneAtATime(async () => {
  if (!run) return;
  if (run.name !== chosenName(run.names)) return void follow();
  const tab = Object.hasOwn(VIEWS, address().tab) ? address().tab : "curves";
  show(byId("run"), run.names, () => run.names.map((name) => element("option", { value: name }, name)));
  if (byId("run").selectedIndex !== run.place) byId("run").selectedIndex = run.place;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.dataset.view === tab;
  showSummary(run.summary);

  const hasView = Boolean(run.summary) || tab === "curves"; // the curves are of all runs
  const absence = run.place < 0 ? `This dashboard has no run named ${run.name}.` : `${run.name} holds no run at the moment.`;
  showText(byId("absent"), absence);
  byId("absent").hidden = Boolean(run.summary);
  for (const section of document.querySelectorAll("section")) section.hidden = !hasView || section.dataset.view !== tab;
  if (hasView) await VIEWS[tab](run);
});

function onAddress() {
  for (const link of document.querySelectorAll("nav a")) link.href = hashWith({}, link.dataset.view);
  draw();
}

byId("run").addEventListener("change", ({ target }) => go({ run: target.value, ...OF_ONE_RUN }));
for (const event of ["hashchange", "redraw"]) addEventListener(event, onAddress);
addEventListener("resize", draw);
setInterval(() => document.hidden || follow(), REFRESH_MS);
onAddress();
follow();
