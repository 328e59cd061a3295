import { fillFromAddress, keepInAddress } from "./address.js";
import { byId, card, element, get, Refusal, show, showText } from "./page.js";

const ACTIVITIES = ["sampling", "tokenizing", "evaluating", "training", "waiting", "publishing", "checkpointing"];
const MOST_TICKS = 8;
const LABELLED_PERCENT = 2; // a narrower bar has no room for its step

const lastStep = byId("last-step");
keepInAddress(lastStep);

// Round numbers of seconds, from 0 up to `length`.
function ticks(length) {
  const power = 10 ** Math.floor(Math.log10(length / MOST_TICKS));
  const gap = [1, 2, 5, 10].map((factor) => factor * power).find((gap) => length / gap <= MOST_TICKS);
  return Array.from({ length: Math.floor(length / gap) + 1 }, (_, place) => Number((place * gap).toPrecision(6)));
}

function lanes(spans) {
  const start = Math.min(...spans.map((span) => span.start));
  const length = Math.max(0.001, Math.max(...spans.map((span) => span.end)) - start);
  const percent = (seconds) => (100 * seconds) / length;
  const lane = (name, className, children) => element("div", { className: "lane" }, name, element("div", { className }, children));

  function bar(span) {
    const seconds = span.end - span.start;
    const title = `Step ${span.step}: ${span.activity} for ${seconds.toFixed(2)} s`;
    const made = element("div", { className: span.activity, title }, percent(seconds) > LABELLED_PERCENT ? span.step : "");
    Object.assign(made.style, { left: `${percent(span.start - start)}%`, width: `${percent(seconds)}%` });
    return made;
  }

  function tick(seconds) {
    const made = element("span", {}, `${seconds} s`);
    made.style.left = `${percent(seconds)}%`;
    return made;
  }

  const names = [...new Set(spans.map((span) => span.lane))];
  const tracks = names.map((name) => lane(name, "track", spans.filter((span) => span.lane === name).map(bar)));
  const axis = lane(`from ${new Date(1000 * start).toLocaleTimeString()}`, "axis", ticks(length).map(tick));
  const activities = ACTIVITIES.filter((name) => spans.some((span) => span.activity === name));
  const keys = activities.map((name) => element("span", { className: `key ${name}` }, name));
  return card(`${length.toFixed(1)} seconds; bars show their step`, tracks, axis, element("p", { className: "keys" }, keys));
}

function verdict({ spans, trainer_waits, explorers_wait }) {
  if (!spans.length) return "No step has been recorded yet.";
  if (trainer_waits === null) return "Nothing was trained in this time.";
  const percent = (share) => `${Math.round(100 * share)}%`;
  const trainer = `The trainer waits for batches ${percent(trainer_waits)} of the time that its steps take.`;
  return explorers_wait === null ? trainer : `${trainer} The explorers wait for weights ${percent(explorers_wait)} of it.`;
}

export async function showTimeline({ place }) {
  fillFromAddress(lastStep);
  let spans = [];
  try {
    const timeline = await get(`/${place}/timeline`, { last: lastStep.value });
    if (!timeline) return;
    spans = timeline.spans;
    showText(byId("verdict"), verdict(timeline));
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
    showText(byId("verdict"), error.message);
  }
  show(byId("lanes"), spans, () => (spans.length ? lanes(spans) : []));
}
