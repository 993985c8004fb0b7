// Draws the turns of the chat, as Markdown, plain text or coloured tokens.

import { copy } from "./copy.js";
import { byId, element, setChildren, setText } from "./dom.js";
import { drawFooter } from "./footer.js";
import { renderMarkdown } from "./markdown.js";
import { drawPictures } from "./pictures.js";
import { partTokens } from "./reply.js";
import { state } from "./state.js";

const log = byId("log");

// What each reply's element shows now, so that only the replies that changed are drawn again.
const shown = new WeakMap();

export function drawLog() {
  setLength(log, state.turns.length, byId("turn"));
  for (const [index, turn] of state.turns.entries()) {
    const article = log.children[index];
    const followsForgotten = index > 0 && state.turns[index - 1].isForgotten;
    article.querySelector(".horizon").hidden = turn.isForgotten || !followsForgotten;
    drawPictures(article.querySelector(".pictures"), turn.pictures);
    setText(article.querySelector(".user"), turn.question);
    drawEarlierReplies(article.querySelector(".earlier"), turn.earlierReplies);
    drawReply(article.querySelector(".reasoning"), article.querySelector(".assistant"), turn.reply);
    drawFooter(article, turn);
  }
  log.classList.toggle("coloured", state.showsColours);
  log.classList.toggle("plain", state.showsPlainText);
  drawLegend();
}

// Adds copies of the template, or removes the last children, until there are that many.
function setLength(parent, length, template) {
  while (parent.children.length > length) {
    parent.lastChild.remove();
  }
  while (parent.children.length < length) {
    parent.append(template.content.firstElementChild.cloneNode(true));
  }
}

function drawEarlierReplies(list, replies) {
  setLength(list, replies.length, byId("earlier-reply"));
  list.hidden = replies.length === 0;
  for (const [index, reply] of replies.entries()) {
    const fold = list.children[index];
    setText(fold.querySelector("summary"), `Earlier reply ${index + 1}`);
    drawReply(fold.querySelector("blockquote"), fold.querySelector(".answer"), reply);
    const button = fold.querySelector(":scope > .copy");
    button.onclick = () => copy(reply.answer || reply.reasoning, button);
  }
}

function drawReply(reasoning, answer, reply) {
  const view = [state.showsColours, state.showsPlainText];
  const version = [...view, reply.tokens.length, reply.reasoning.length, reply.answer.length].join();
  const before = shown.get(answer);
  if (before?.reply === reply && before.version === version) {
    return;
  }
  shown.set(answer, { reply, version });

  const parts = state.showsColours ? partTokens(reply) : reply;
  setChildren(reasoning.querySelector(".text"), render(parts.reasoning));
  setChildren(answer, render(parts.answer));
  reasoning.hidden = !reply.reasoning;
}

// A part is a list of tokens if they are coloured, and otherwise a text.
function render(part) {
  if (state.showsColours) {
    return part.map((token) => element("span", token.origin, token.text));
  }
  return state.showsPlainText ? [document.createTextNode(part)] : renderMarkdown(part);
}

// The legend names only the origins that are on the page.
function drawLegend() {
  byId("origins").hidden = !state.showsColours;
  for (const entry of byId("origins").children) {
    entry.hidden = !state.showsColours || !log.querySelector(`.${entry.className}`);
  }
}
