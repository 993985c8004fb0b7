// The line under a reply: what became of it, and what can be done next.

import { clear, isAnswered, rememberedTurns, retry, retryWithLess, takeBack } from "./conversation.js";
import { copy } from "./copy.js";
import { byId, element, setChildren, setText } from "./dom.js";
import { hasText } from "./reply.js";
import { followTheEnd } from "./scroll.js";
import { state } from "./state.js";

const WAITING = "Waiting for the server, which is reading the chat or is busy with others…";
const UNSEEN = "The model does not see this message.";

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
  const isUnseen = !isLast && !isAnswered(turn);
  setText(note, isUnseen ? `${noteFor(reply)} ${UNSEEN}` : noteFor(reply));
  note.classList.toggle("warning", Boolean(reply.retryProblem) || ![null, "done", "stopped"].includes(reply.ending));

  const labels = isLast ? waysOn(turn) : [];
  const buttons = labels.map((label) => element("button", "", label));
  if (reply.ending && reply.answer) {
    buttons.push(element("button", "copy", "Copy reply"));
  }
  const actions = article.querySelector(".actions");
  setChildren(actions, buttons);
  actions.onclick = (event) => act(event.target, reply);

  // A screen reader waits for the whole reply, and does not read it again at each token.
  article.ariaBusy = String(reply.ending === null && hasText(reply));
}

function noteFor(reply) {
  const retried = reply.retryProblem ? ` The retry failed. ${reply.retryProblem}` : "";
  switch (reply.ending) {
    case null:
      return hasText(reply) ? "" : WAITING;
    case "done":
      return reply.answer.trim() ? "" : `The model gave no answer.${retried}`;
    case "stopped":
      return hasText(reply) ? `Stopped.${retried}` : "Stopped before the reply began.";
    case "length":
      return `The reply hit the length limit.${retried}`;
    default:
      return hasText(reply) ? `The reply was cut short. ${reply.retryProblem || reply.problem}` : reply.problem;
  }
}

function waysOn(turn) {
  const { reply } = turn;
  const labels = [];
  if (reply.ending === null || (reply.ending === "done" && isAnswered(turn))) {
    return labels;
  }
  if (reply.ending === "length" || reply.ending === "overflow") {
    if (rememberedTurns().length > 0) {
      labels.push("Retry without older messages");
    }
    labels.push("New chat");
  } else if (reply.ending === "long message") {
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
  if (button.matches(".copy")) {
    copy(reply.answer, button);
  } else if (button.matches("button")) {
    ACTIONS[button.textContent]();
    followTheEnd();
    byId("message").focus();
  }
}
