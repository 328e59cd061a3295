// Boxes of tokens. A token is its text, its mask, and its log-probability or null. An image stands for all of its
// tokens, and also has its hash.
import { element, faint, rounded } from "./page.js";

const DARKEST = 0.75;
const LOGPROB_FOR_OPAQUE = -8;

function tokenSpan([text, mask, logprob]) {
  const span = element("span", { className: mask ? "trained" : "masked" }, text);
  if (mask && logprob !== null) {
    span.title = `log-probability ${rounded(logprob)}`;
    span.dataset.logprob = logprob.toFixed(2);
    span.style.background = `rgb(240 130 30 / ${Math.min(DARKEST, logprob / LOGPROB_FOR_OPAQUE)})`;
  }
  return span;
}

// `fetchImage` gives the promise of an image's URL and size, for its hash.
function picture([text, , , digest], fetchImage) {
  const image = element("img", { alt: text });
  fetchImage(digest).then(
    ({ url, size }) => Object.assign(image, { src: url, title: `${text}, ${size} pixels` }),
    (error) => image.replaceWith(element("span", { className: "wrong" }, `${text}: ${error.message}`)),
  );
  return image;
}

export function promptBox(tokens, fetchImage) {
  const box = element("div", { className: "tokens", tabIndex: 0 });
  for (const token of tokens) box.append(token[3] ? picture(token, fetchImage) : tokenSpan(token));
  return box;
}

// The tokens, and a line that gives the log-probability of the one that is picked, by pointer or by arrow keys.
export function replyBox(tokens, fetchImage) {
  const box = promptBox(tokens, fetchImage);
  const spans = [...box.querySelectorAll("[data-logprob]")];
  if (!spans.length) return box;
  const logprobs = tokens.filter(([, mask]) => mask).map(([, , logprob]) => logprob);
  const mean = logprobs.reduce((sum, logprob) => sum + logprob) / logprobs.length;
  const ofAll = `Mean log-probability ${rounded(mean)}`;
  const readout = Object.assign(faint(ofAll), { role: "status" });
  readout.classList.add("readout");
  let picked = -1;

  function pick(place) {
    spans[picked]?.classList.remove("picked");
    picked = place;
    const span = spans[picked];
    span?.classList.add("picked");
    readout.textContent = span ? `${span.title}: ${JSON.stringify(span.textContent)}` : ofAll;
  }

  box.addEventListener("pointerover", ({ target }) => pick(spans.indexOf(target)));
  box.addEventListener("pointerleave", () => pick(-1));
  box.addEventListener("focus", () => pick(Math.max(0, picked)));
  box.addEventListener("blur", () => pick(-1));
  box.addEventListener("keydown", (event) => {
    const place = { ArrowLeft: picked - 1, ArrowRight: picked + 1, Home: 0, End: spans.length - 1 }[event.key];
    if (place === undefined || event.altKey || event.metaKey) return; // with those, an arrow is Back or Forward
    event.preventDefault();
    pick(Math.min(Math.max(0, place), spans.length - 1));
    spans[picked].scrollIntoView({ block: "nearest" });
  });
  return [box, readout];
}
