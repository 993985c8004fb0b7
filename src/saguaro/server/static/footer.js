// The line under a reply: what became of it, and what can be done next.

import { clear, rememberedTurns, retry, retryWithLess, takeBack } from "./conversation.js";
import { copy } from "./copy.js";
import { byId, element, setChildren, setText } from "./dom.js";
import { hasText } from "./reply.js";
import { followTheEnd } from "./scroll.js";
import { state } from "./state.js";

const WAITING = "Waiting for the server, which is reading the chat or is busy with others…";

// The buttons that act on the last turn, by their labels.
const ACTIONS = {
  "Retry": retry,
  "Retry without older messages": retryWithLess,
  "Edit": takeBack,
  "New chat": clear,
};

export function drawFooter(article, turn) {
  const { reply } = turn;
  const isLast = turn === state.turns.at(-1);
  const note = article.querySelector(".note");
  setText(note, noteFor(reply));
  note.classList.toggle("warning", ![null, "done", "stopped"].includes(reply.ending));

  const labels = isLast ? waysOn(reply) : [];
  if (reply.ending && reply.answer) {
    labels.push("Copy reply");
  }
  const buttons = labels.map((label) => element("button", "", label));
  const actions = article.querySelector(".actions");
  setChildren(actions, buttons);
  actions.onclick = (event) => act(event.target, reply);

  // A screen reader waits for the whole reply, and does not read it again at each token.
  article.ariaBusy = String(reply.ending === null && hasText(reply));
}

function noteFor(reply) {
  switch (reply.ending) {
    case null:
      return hasText(reply) ? "" : WAITING;
    case "done":
      return reply.answer.trim() ? "" : "The model gave no answer.";
    case "stopped":
      return hasText(reply) ? "Stopped." : "Stopped before the reply began.";
    case "length":
      return "The reply hit the length limit.";
    default:
      return hasText(reply) ? `The reply was cut short. ${reply.problem}` : reply.problem;
  }
}

function waysOn(reply) {
  const labels = [];
  if (reply.ending === null || (reply.ending === "done" && reply.answer.trim())) {
    return labels;
  }
  if (reply.ending === "length" || reply.ending === "overflow") {
    if (rememberedTurns().length > 0) {
      labels.push("Retry without older messages");
    }
    labels.push("New chat");
  } else {
    labels.push("Retry");
  }
  if (!hasText(reply)) {
    labels.push("Edit");
  }
  return labels;
}

function act(button, reply) {
  if (button.tagName !== "BUTTON") {
    return;
  }
  const label = button.textContent;
  if (label in ACTIONS) {
    ACTIONS[label]();
    followTheEnd();
    // The button is about to go, and would take the keyboard's focus with it.
    byId("message").focus();
  } else {
    copy(reply.answer, button);
  }
}
