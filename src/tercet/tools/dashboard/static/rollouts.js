import { byId, card, chart, element, get, isNews, rounded, table } from "./page.js";

const form = byId("filters");
const view = { page: 0, serial: null, plot: null };
const changed = () => form.dispatchEvent(new Event("navigate", { bubbles: true }));

function go(changes) {
  Object.assign(view, changes);
  setTimeout(changed); // a reset has not cleared the form yet
}

form.addEventListener("input", () => (view.page = 0));
form.addEventListener("reset", () => go({ page: 0, serial: null }));
form.addEventListener("submit", (event) => event.preventDefault());
byId("run").addEventListener("input", () => Object.assign(view, { page: 0, serial: null }));
byId("newer").onclick = () => go({ page: view.page - 1 });
byId("older").onclick = () => go({ page: view.page + 1 });

const link = (text, title, onclick) => element("button", { className: "link", title, onclick }, text);

function follow(task) {
  form.elements.task.value = task;
  form.elements.step.value = "";
  go({ page: 0 });
}

function token([text, mask, logprob]) {
  if (!mask) return element("span", { className: "masked" }, text);
  const span = element("span", { className: "trained", title: `log-probability ${rounded(logprob)}` }, text);
  span.style.background = `rgb(240 130 30 / ${Math.min(0.75, -logprob / 8)})`;
  return span;
}

const tokens = (list) => element("div", { className: "tokens" }, list.map(token));

function showGroup({ task, error, count, experiences }) {
  const [{ tokens: first }] = experiences;
  const differs = (_, place) => experiences.some(({ tokens }) => tokens[place]?.[1] !== 0 || tokens[place][0] !== first[place][0]);
  const shared = Math.max(0, first.findIndex(differs));
  const replies = experiences.map((each) => {
    const parts = Object.entries(each.rewards).map(([name, value]) => `${name} ${rounded(value)}`);
    const info = Object.keys(each.info).length && JSON.stringify(each.info);
    const cut = each.left_out && `${each.left_out} earlier tokens are not shown`;
    const notes = [each.role, each.finish_reason, ...parts, info, cut].filter(Boolean).join(" · ");
    const title = element("h2", {}, `Episode ${each.episode ?? ""}: reward ${rounded(each.reward)}`);
    return element("div", {}, title, tokens(each.tokens.slice(shared)), element("div", { className: "faint" }, notes));
  });
  const key = "Grey text has no loss. Underlined tokens are trained on; the more orange, the less likely they were.";
  byId("group").replaceChildren(
    card(
      `Task ${task}: ${replies.length} of ${count} experiences`,
      element("p", { className: "faint" }, error ?? key),
      tokens(first.slice(0, shared)),
      element("div", { className: "replies" }, replies),
    ),
  );
  byId("group").scrollIntoView({ block: "nearest" });
}

export async function showRollouts(run) {
  const found = await get(`/${run}/rollouts`, { ...Object.fromEntries(new FormData(form)), page: view.page });
  if (isNews("rollouts", [run, found])) {
    const first = view.page * found.page_size;
    const range = found.total ? `${first + 1}–${first + found.rows.length} of ` : "";
    byId("found").textContent = `${range}${found.total.toLocaleString("en")} experiences${found.indexing ? " so far" : ""}`;
    byId("newer").disabled = !view.page;
    byId("older").disabled = first + found.rows.length >= found.total;
    const rows = found.rows.map((row) => [
      row.step,
      link(row.task, "Follow this task through training", () => follow(row.task)),
      ...[rounded(row.reward), row.finish_reason, row.length, row.version],
      link(row.preview || "(empty)", "Show its group", () => go({ serial: row.serial })),
    ]);
    byId("experiences").replaceChildren(table(["Step", "Task", "Reward", "Finish", "Tokens", "Version", "Reply"], rows));
    view.plot?.destroy();
    byId("history").replaceChildren();
    const points = [0, 1].map((column) => found.history.map((pair) => pair[column]));
    view.plot = points[0].length ? chart(byId("history").appendChild(card("This task")), [["mean reward", points]]) : null;
  }
  if (isNews("group", [run, view.serial])) {
    byId("group").replaceChildren();
    if (view.serial !== null) showGroup(await get(`/${run}/group`, { serial: view.serial }));
  }
}
