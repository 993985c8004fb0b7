// Starts the page. All that it shows is drawn from `state`, again after each change.

import { drawComposer } from "./composer.js";
import { watchServer } from "./connection.js";
import { clear, rememberAll, undoClear } from "./conversation.js";
import { byId, isUsable } from "./dom.js";
import { drawLog } from "./log.js";
import { changed, onChange, state } from "./state.js";
import { drawTimeline } from "./timeline.js";

function draw() {
  const focused = document.activeElement;
  drawLog();
  drawTimeline(state.turns.at(-1)?.reply);
  drawComposer();
  byId("colours").checked = state.showsColours;
  byId("plain").checked = state.showsPlainText;
  byId("clear").disabled = state.turns.length === 0;
  byId("cleared").hidden = state.clearedTurns.length === 0;
  // A control that has just gone would leave the keyboard's focus nowhere.
  if (!isUsable(focused)) {
    byId("message").focus();
  }
}

// The second click of a double click would land on whatever the first one put under the pointer.
// Copying twice is harmless.
function ignoreSecondClick(event) {
  if (event.detail > 1 && event.target.closest("button:not(.copy)")) {
    event.preventDefault();
    event.stopPropagation();
  }
}

document.addEventListener("click", ignoreSecondClick, { capture: true });

byId("colours").addEventListener("change", (event) => {
  state.showsColours = event.target.checked;
  state.showsPlainText = false;
  changed();
});

byId("plain").addEventListener("change", (event) => {
  state.showsPlainText = event.target.checked;
  state.showsColours = false;
  changed();
});

byId("log").addEventListener("click", (event) => {
  if (event.target.matches(".horizon button")) {
    rememberAll();
  }
});

byId("clear").addEventListener("click", () => {
  clear();
  byId("message").focus();
});

byId("undo").addEventListener("click", () => {
  undoClear();
  byId("message").focus();
});

// In a small window the timeline starts folded, to leave the height to the chat.
byId("timeline").open = matchMedia("(min-width: 34rem) and (min-height: 34rem)").matches;

onChange(draw);
draw();
watchServer();
