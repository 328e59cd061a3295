// What the views share. Text only ever becomes text nodes, never markup.
export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) made.append(child ?? "");
  return made;
}

export const card = (title, ...children) => element("div", { className: "card" }, element("h2", {}, title), ...children);

export function table(headings, rows) {
  if (!rows.length) return element("span", { className: "faint" }, "None");
  const row = (tag, cells) => element("tr", {}, cells.map((cell) => element(tag, {}, cell)));
  return element("table", { className: "rows" }, row("th", headings), rows.map((cells) => row("td", cells)));
}

export const rounded = (value) => (value == null ? "none" : String(Number(value.toPrecision(4))));

export async function get(path, query = {}) {
  const response = await fetch(`/api/runs${path}?${new URLSearchParams(query)}`);
  const body = await response.json();
  if (!response.ok) throw new Error(body.error);
  return body;
}

// Drawing again loses a selection or a scroll position, so it is done only when there is news.
const drawn = new Map();
export function isNews(name, data) {
  const text = JSON.stringify(data);
  return drawn.get(name) !== text && Boolean(drawn.set(name, text));
}

const COLOURS = ["#2459c4", "#d1581f", "#17805c", "#7a4fc9", "#b8366b", "#8a7400", "#0b84a5", "#555555"];

const DASHES = [[], [7, 4], [2, 3], [10, 3, 2, 3]];

// Each of `lines` is a label, its steps and values, and the numbers of its colour and dashes.
export function chart(parent, lines) {
  const series = lines.map(([label, , colour = 0, dash = 0]) => ({
    label,
    stroke: COLOURS[colour % COLOURS.length],
    dash: DASHES[dash % DASHES.length],
    width: 2,
    spanGaps: true,
    value: (_, value) => (value == null ? "" : rounded(value)),
  }));
  const options = {
    legend: { markers: { dash: (_, index) => (series[index - 1].dash.length ? "dashed" : "solid") } },
    width: parent.clientWidth - 24,
    height: 170,
    scales: { x: { time: false } },
    axes: [
      { size: 30, incrs: [1, 10, 100, 1e3, 1e4, 1e5, 1e6].flatMap((power) => [power, 2 * power, 5 * power]) },
      { size: 58, values: (_, ticks) => ticks.map(rounded) },
    ],
    series: [{ label: "step", value: (_, value) => value ?? "" }, ...series],
  };
  return new uPlot(options, uPlot.join(lines.map(([, points]) => points)), parent);
}
