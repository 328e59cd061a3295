import { byId, card, chart, element, get, isNews } from "./page.js";

const CHARTS = new Map([
  ["Reward", /^rollout\/reward(\/|$)/],
  ["Held-out reward", /^eval\/([^/]+\/)?reward$|^eval\/pass@\d+$/],
  ["Loss", /^(actor|critic)\/(sft_)?loss$/],
  ["KL", /[/_]kl$/],
  ["Entropy", /^actor\/entropy$/],
  ["Reply length", /^(rollout|eval)\/length$/],
  ["Cut short, and without signal", /^rollout\/(truncated|no_signal)$/],
  ["Log-probability gap", /^actor\/logprob_gap$/],
  ["Staleness", /^rollout\/staleness$/],
  ["Seconds", /^time\/(step|train|wait)$/],
].map(([title, pattern]) => [title, (key) => pattern.test(key)]));
let plots = [];

byId("another").addEventListener("input", ({ target: { value } }) => CHARTS.set(value, (key) => key === value));

export async function showCurves(_, names) {
  const runs = await Promise.all(names.map((_, run) => get(`/${run}/curves`)));
  if (!isNews("curves", [runs, CHARTS.size, innerWidth])) return;
  const keys = [...new Set(runs.flatMap(Object.keys))].sort();
  byId("another").replaceChildren(...["", ...keys].map((key) => element("option", { value: key }, key)));
  for (const plot of plots.splice(0)) plot.destroy();
  byId("charts").replaceChildren(keys.length ? "" : "No step has been recorded yet.");
  for (const [title, matches] of CHARTS) {
    // A run has one colour in every chart.
    const line = (key, place, run) =>
      runs.length > 1 ? [`${names[run]}: ${key}`, runs[run][key], run, place] : [key, runs[run][key], place];
    const lines = keys
      .filter(matches)
      .flatMap((key, place) => runs.map((_, run) => line(key, place, run)))
      .filter(([, points]) => points);
    if (lines.length) plots.push(chart(byId("charts").appendChild(card(title)), lines));
  }
}
