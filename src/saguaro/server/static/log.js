// Draws the turns of the chat, as Markdown or as coloured tokens.

import { byId, element, setChildren, setText } from "./dom.js";
import { drawFooter } from "./footer.js";
import { renderMarkdown } from "./markdown.js";
import { partTokens } from "./reply.js";
import { state } from "./state.js";

const log = byId("log");

// What each turn's element shows now, so that only the turns that changed are drawn again.
const shown = new WeakMap();

export function drawLog() {
  while (log.children.length > state.turns.length) {
    log.lastChild.remove();
  }
  while (log.children.length < state.turns.length) {
    log.append(byId("turn").content.firstElementChild.cloneNode(true));
  }
  for (const [index, turn] of state.turns.entries()) {
    const article = log.children[index];
    const followsForgotten = index > 0 && state.turns[index - 1].isForgotten;
    article.querySelector(".horizon").hidden = turn.isForgotten || !followsForgotten;
    setText(article.querySelector(".user"), turn.question);
    drawReply(article, turn.reply);
    drawFooter(article, turn);
  }
  log.classList.toggle("coloured", state.showsColours);
  drawLegend();
}

function drawReply(article, reply) {
  const version = [state.showsColours, reply.tokens.length, reply.reasoning.length, reply.answer.length].join();
  const before = shown.get(article);
  if (before?.reply === reply && before.version === version) {
    return;
  }
  shown.set(article, { reply, version });

  const render = state.showsColours ? renderTokens : renderMarkdown;
  const parts = state.showsColours ? partTokens(reply) : reply;
  setChildren(article.querySelector(".reasoning .text"), render(parts.reasoning));
  setChildren(article.querySelector(".assistant"), render(parts.answer));
  article.querySelector(".reasoning").hidden = !reply.reasoning;
}

function renderTokens(tokens) {
  return tokens.map((token) => element("span", token.origin, token.text));
}

// The legend names only the origins that are on the page.
function drawLegend() {
  byId("origins").hidden = !state.showsColours;
  for (const entry of byId("origins").children) {
    entry.hidden = !state.showsColours || !log.querySelector(`.${entry.className}`);
  }
}
