// The list of experiences, with its filters and pages.
import { address, fillFromAddress, go, keepInAddress } from "./address.js";
import { Chart } from "./chart.js";
import { openGroup, showGroup } from "./group.js";
import { button, byId, get, Refusal, rounded, show, showText, table } from "./page.js";

const form = byId("filters");
const fields = [...form.querySelectorAll("[name]")];
const FIRST_PAGE = { page: null, until: null };
const NO_FILTERS = Object.fromEntries(fields.map((field) => [field.name, null]));
const NOTHING = { rows: [], history: [], total: 0, newer: 0, page: 0, page_size: 0 };

// A new step would push the rows down, so a list ends at the step that was the newest when it was first shown.
let pinned = { list: null, step: null };
let isHistoryHidden = false;
const taskHistory = new Chart((_, hide) => {
  isHistoryHidden = hide;
  go({}, { replace: true });
});
byId("history").append(taskHistory.root);

const pageNumber = () => Math.min(Number.MAX_SAFE_INTEGER, Math.max(1, Math.floor(Number(address().query.get("page"))) || 1));
const turnTo = (page) => go({ page: page > 1 ? page : null, until: pinned.step });
const follow = (task) => go({ task, step: null, ...FIRST_PAGE });

for (const field of fields) keepInAddress(field, FIRST_PAGE);
form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("reset", () => go({ ...NO_FILTERS, ...FIRST_PAGE, group: null }));
byId("newer").onclick = () => turnTo(pageNumber() - 1);
byId("older").onclick = () => turnTo(pageNumber() + 1);
byId("latest").onclick = () => {
  pinned = { list: null, step: null };
  go(FIRST_PAGE);
};

// A column is left out if no row has a value for it, as for the rewards of SFT.
const COLUMNS = [
  ["Step", "step"],
  ["Task", "task", (row) => row.task && link(row.task, "Follow this task through training", () => follow(row.task))],
  ["Role", "role"],
  ["Reward", "reward", (row) => rounded(row.reward)],
  ["Finish", "finish_reason"],
  ["Tokens", "length"],
  ["Version", "version"],
  ["Reply", "preview", replyLink],
];

const link = (text, title, onclick) => button(text, onclick, { className: "link", title });

function replyLink(row) {
  const open = () => openGroup(row.serial, row.place, made, { until: pinned.step });
  const made = link(row.preview.trim() ? row.preview : "(empty)", "Show its group", open);
  made.dataset.group = row.serial;
  return made;
}

function listing(rows) {
  const columns = COLUMNS.filter(([, key]) => rows.some((row) => row[key] !== null));
  const cells = (row) => columns.map(([, key, cell]) => (cell ? cell(row) : row[key]));
  return rows.length ? table(columns.map(([heading]) => heading), rows.map(cells)) : [];
}

async function search({ place, summary }) {
  const { hash } = location;
  const { query } = address();
  const filters = Object.fromEntries(fields.map(({ name }) => [name, query.get(name) ?? ""]));
  const list = JSON.stringify([place, summary.id, filters]);
  const until = query.get("until") ?? (pinned.list === list ? pinned.step : null);
  const page = pageNumber() - 1;
  const before = pinned;
  const found = await get(`/${place}/rollouts`, { ...filters, page, until: until ?? "" });
  const isStillWanted = location.hash === hash && pinned === before;
  if (!found || !isStillWanted) return null;
  pinned = { list, step: until ?? (found.indexing ? null : found.newest_step) };
  if (found.page !== page && !found.indexing) go({ page: found.page ? found.page + 1 : null }, { replace: true });
  return found;
}

function countText({ rows, total, page, page_size, indexing }, summary) {
  const wantsHeldOut = form.elements.held_out.value;
  if (!total && wantsHeldOut && summary.scores_held_out_loss_only) {
    return "This run samples no held-out replies. Its held-out loss is under Curves.";
  }
  const first = page * page_size;
  const range = total ? `${first + 1}–${first + rows.length} of ` : "";
  return `${range}${total.toLocaleString("en")} experiences${indexing ? " so far" : ""}`;
}

function showList(found, text, summary) {
  showText(byId("found"), text);
  byId("found").classList.toggle("wrong", found === NOTHING);
  byId("newer").disabled = !found.page;
  byId("older").disabled = (found.page + 1) * found.page_size >= found.total;
  byId("latest").classList.toggle("unseen", !found.newer);
  showText(byId("latest"), `Show ${found.newer.toLocaleString("en")} new`);
  show(byId("experiences"), [summary.id, found.rows], () => listing(found.rows));
  for (const reply of byId("experiences").querySelectorAll("[data-group]")) {
    reply.closest("tr").classList.toggle("chosen", reply.dataset.group === address().query.get("group"));
  }
  byId("history").hidden = !found.history.length;
  if (found.history.length) {
    const points = [0, 1].map((column) => found.history.map((pair) => pair[column]));
    taskHistory.update([{ label: "mean reward", points }], () => isHistoryHidden);
  }
}

export async function showRollouts(run) {
  fields.forEach(fillFromAddress);
  try {
    const found = await search(run);
    if (found) showList(found, countText(found, run.summary), run.summary);
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
    showList(NOTHING, error.message, run.summary);
  } finally {
    await showGroup(run);
  }
}
