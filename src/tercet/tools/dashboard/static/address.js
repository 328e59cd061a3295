// The view is kept in the address, as in #rollouts?run=first&step=3, so it survives a reload, a link and Back.
// Controls only change the address, and drawing only reads it.
export function address() {
  const [tab, ...query] = location.hash.slice(1).split("?");
  return { tab, query: new URLSearchParams(query.join("?")) };
}

// A change is a text, a list of texts, or null to remove the key.
export function hashWith(changes, tab = address().tab) {
  const { query } = address();
  for (const [key, value] of Object.entries(changes)) {
    const values = [value ?? []].flat().filter((text) => text !== "");
    if (values.length === 1) {
      query.set(key, values[0]);
    } else {
      query.delete(key);
      for (const text of values) query.append(key, text);
    }
  }
  return `#${tab || "curves"}${query.size ? "?" : ""}${query}`;
}

export const redraw = () => dispatchEvent(new Event("redraw"));

// With `replace`, Back skips the present view.
export function go(changes, { replace = false } = {}) {
  const hash = hashWith(changes);
  if (replace) history.replaceState(null, "", hash);
  else if (hash !== location.hash) history.pushState(null, "", hash);
  redraw();
}

// Keep a field's value under its name. What is typed into it in one go is one stop for Back.
export function keepInAddress(field, otherChanges = {}) {
  let typedHash = null;
  field.addEventListener("blur", () => (typedHash = null));
  field.addEventListener("input", () => {
    const isTyping = field.tagName === "INPUT" && location.hash === typedHash;
    go({ [field.name]: field.value, ...otherChanges }, { replace: isTyping });
    typedHash = location.hash;
  });
}

export function fillFromAddress(field) {
  const value = address().query.get(field.name) ?? "";
  if (field.value !== value) field.value = value; // setting it moves the caret
}
