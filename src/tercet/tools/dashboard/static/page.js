// What the views share. Text only ever becomes text nodes, never markup.
export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) made.append(child ?? "");
  return made;
}

export const card = (title, ...children) => element("div", { className: "card" }, element("h2", {}, title), ...children);

export const faint = (...children) => element("div", { className: "faint" }, ...children);

export const button = (label, onclick, properties = {}) => element("button", { onclick, ...properties }, label);

export function table(headings, rows) {
  if (!rows.length) return faint("None");
  const row = (tag, cells) => element("tr", {}, cells.map((cell) => element(tag, {}, cell)));
  return element("table", { className: "rows" }, row("th", headings), rows.map((cells) => row("td", cells)));
}

// A short form of a number, such as 0.1235, 4e-6 or 5e8.
export function rounded(value, digits = 4) {
  if (value == null) return "none";
  const short = Number(value.toPrecision(digits));
  const size = Math.abs(short);
  const isPlain = size === 0 || (size >= 1e-3 && size < 1e6);
  return isPlain ? String(short) : short.toExponential().replace("+", "");
}

// The server's own answer that a request is wrong, which asking again will not change.
export class Refusal extends Error {}

export async function get(path, query = {}) {
  // A relative address would take on a password from the page's own, which `fetch` refuses.
  const url = `${location.origin}/api/runs${path}?${new URLSearchParams(query)}`;
  const response = await fetch(url).catch(() => {
    throw new Error("`tercet ui` does not answer.");
  });
  if (response.ok) return response.json();
  if (response.status === 400 || response.status === 404) throw new Refusal((await response.json()).error);
  throw new Error(`\`tercet ui\` answered ${response.status}: ${await response.text()}`);
}

// Fill `parent` with what `build` returns, unless it already shows this `data`: drawing again loses a selection,
// the focus and a scroll position.
const shown = new WeakMap();
export function show(parent, data, build) {
  const text = JSON.stringify(data);
  if (shown.get(parent) === text) return;
  parent.replaceChildren(...[build()].flat());
  shown.set(parent, text);
}

export const showText = (parent, text) => show(parent, text, () => text);
