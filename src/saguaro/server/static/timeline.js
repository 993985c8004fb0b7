// Draws the three figures and the two lanes of a reply.

import { byId, element, setText } from "./dom.js";
import { emptyReply, endOf, startOf } from "./reply.js";

const NO_FIGURE = "–";

export function drawTimeline(reply = emptyReply()) {
  drawFigures(reply.totals);
  drawLanes(reply.recentRounds);
  drawMeanTimes(reply.recentRounds);
}

function drawFigures({ rounds, tokens, seconds, hits, misses }) {
  const lookups = hits + misses;
  setText(byId("speed"), seconds ? (tokens / seconds).toFixed(1) : NO_FIGURE);
  setText(byId("yield"), rounds ? (tokens / rounds).toFixed(2) : NO_FIGURE);
  setText(byId("hits"), lookups ? `${Math.round((100 * hits) / lookups)}%` : NO_FIGURE);
}

function drawLanes(rounds) {
  const from = rounds.length ? startOf(rounds[0]) : 0;
  const to = rounds.length ? endOf(rounds.at(-1)) : 0;
  for (const lane of ["verifier", "speculator"]) {
    const steps = rounds.flatMap((round) => round[lane]);
    const bars = steps.map((step) => bar(step, from, to));
    byId(lane).replaceChildren(...bars);
  }
  setText(byId("span"), rounds.length ? `the last ${(to - from).toFixed(2)} s` : "");
}

// The glossary says how long each kind of bar is, for those who cannot hover over one.
function drawMeanTimes(rounds) {
  const steps = rounds.flatMap((round) => [...round.verifier, ...round.speculator]);
  for (const place of byId("glossary").querySelectorAll("[data-kind]")) {
    const own = steps.filter(([kind]) => kind === place.dataset.kind);
    const seconds = own.reduce((sum, [, start, end]) => sum + end - start, 0);
    setText(place, own.length ? `Mean: ${((1000 * seconds) / own.length).toFixed(1)} ms.` : "");
  }
}

function bar([kind, start, end], from, to) {
  const percent = (seconds) => `${(100 * seconds) / (to - from)}%`;
  const milliseconds = (1000 * (end - start)).toFixed(1);
  const made = element("i", kind);
  made.title = `${nameOf(kind)}, ${milliseconds} ms`;
  made.style.left = percent(start - from);
  made.style.width = percent(end - start);
  return made;
}

// A bar goes by the name that the legend gives it.
function nameOf(kind) {
  const [swatch] = byId("bars").getElementsByClassName(kind);
  return swatch?.parentElement.textContent ?? kind;
}
