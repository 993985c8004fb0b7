// Keeps the end of the chat in view as it grows, unless the reader has scrolled up or is about to click.

import { byId } from "./dom.js";
import { state } from "./state.js";

const NEAR_END_PX = 8;

const chat = byId("chat");
let isFollowing = true;
let isHeld = false;
let lastTop = 0;

export function followTheEnd() {
  isFollowing = true;
  isHeld = false;
  keepUp();
}

function keepUp() {
  // An empty chat holds only the introduction, which is read from the top.
  if (isFollowing && !isHeld && state.turns.length > 0) {
    chat.scrollTop = chat.scrollHeight;
    lastTop = chat.scrollTop;
  }
}

chat.addEventListener("scroll", () => {
  const below = chat.scrollHeight - chat.scrollTop - chat.clientHeight;
  if (below < NEAR_END_PX) {
    isFollowing = true;
  } else if (chat.scrollTop < lastTop) {
    isFollowing = false;
  }
  lastTop = chat.scrollTop;
});

// What the pointer presses, or has been moved onto to click, must not scroll away from under it.
function holdUnderPointer(event) {
  isHeld = event.buttons > 0 || event.target.closest(".copy, a, summary") !== null;
}

for (const type of ["pointerdown", "pointermove", "pointerup"]) {
  chat.addEventListener(type, holdUnderPointer);
}

chat.addEventListener("pointerleave", () => {
  isHeld = false;
});

// The end moves when the log grows, and when another part of the page takes height from the chat.
const sizes = new ResizeObserver(keepUp);
sizes.observe(byId("log"));
sizes.observe(chat);
