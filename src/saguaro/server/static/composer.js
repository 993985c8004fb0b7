// The box in which a message is typed, with Send and Stop.

import { isRunning, putInBox, send, stop } from "./conversation.js";
import { byId } from "./dom.js";
import { drawAttached } from "./pictures.js";
import { followTheEnd } from "./scroll.js";
import { changed, state } from "./state.js";

const box = byId("message");

// Text may have been typed while the scripts were still loading.
if (box.value && box.value !== state.unsent) {
  putInBox(box.value);
}

export function drawComposer() {
  if (box.value !== state.unsent) {
    setBox(state.unsent);
  }
  drawAttached();
  // Stop has a place of its own, so that no click meant for Send can cancel a reply.
  byId("stop").hidden = !isRunning();
  byId("send").disabled = isRunning();
}

function setBox(text) {
  state.unsent = text;
  box.value = text;
  fitBox();
}

// Makes the box as high as its text. The style sheet sets the most that it may take.
function fitBox() {
  const borders = box.offsetHeight - box.clientHeight;
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight + borders}px`;
}

function submit(event) {
  event.preventDefault();
  const question = box.value.trimEnd();
  if ((!question && state.unsentPictures.length === 0) || isRunning()) {
    return;
  }
  setBox("");
  send(question);
  followTheEnd();
  box.focus();
}

byId("ask").addEventListener("submit", submit);

box.addEventListener("input", () => {
  state.unsent = box.value;
  fitBox();
  changed();
});

// While an input method composes a character, Enter and Esc belong to it.
box.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    submit(event);
  }
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) {
    stop();
  }
});

byId("stop").addEventListener("click", () => {
  stop();
  box.focus();
});

window.addEventListener("resize", fitBox);
