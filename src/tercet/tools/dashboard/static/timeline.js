import { byId, card, element, get, isNews } from "./page.js";

const ACTIVITIES = ["sampling", "evaluating", "training", "waiting", "publishing", "checkpointing"];

// The seconds in which any of the spans goes on.
function covered(spans) {
  let [total, reached] = [0, -Infinity];
  for (const { start, end } of spans.toSorted((a, b) => a.start - b.start)) {
    total += Math.max(0, end - Math.max(start, reached));
    reached = Math.max(reached, end);
  }
  return total;
}

export async function showTimeline(run) {
  const spans = await get(`/${run}/timeline`, { last: byId("last-step").value });
  if (!isNews("timeline", spans)) return;
  byId("lanes").replaceChildren();
  byId("verdict").textContent = "No step has been recorded yet.";
  if (!spans.length) return;

  const start = Math.min(...spans.map((span) => span.start));
  const length = Math.max(...spans.map((span) => span.end)) - start;
  const percent = (seconds) => (100 * seconds) / length;
  const lanes = [...new Set(spans.map((span) => span.lane))].map((lane) => {
    const bars = spans.filter((span) => span.lane === lane).map((span) => {
      const title = `Step ${span.step}: ${span.activity} for ${(span.end - span.start).toFixed(2)} s`;
      const bar = element("div", { className: span.activity, title }, percent(span.end - span.start) > 2 ? span.step : "");
      Object.assign(bar.style, { left: `${percent(span.start - start)}%`, width: `${percent(span.end - span.start)}%` });
      return bar;
    });
    return element("div", { className: "lane" }, lane, element("div", { className: "track" }, bars));
  });
  const keys = ACTIVITIES.map((name) => element("span", { className: `key ${name}` }, name));
  byId("lanes").append(card(`${length.toFixed(1)} seconds; bars show their step`, lanes, element("p", {}, keys)));

  const waits = percent(covered(spans.filter((span) => span.activity === "waiting")));
  const sampling = spans.filter((span) => span.lane.startsWith("explorer"));
  byId("verdict").textContent =
    `The trainer waits for batches ${waits.toFixed(0)}% of this time.` +
    (sampling.length ? ` The explorers wait for weights ${(100 - percent(covered(sampling))).toFixed(0)}% of it.` : "");
}
