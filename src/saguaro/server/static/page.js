// Starts the page. All that it shows is drawn from `state`, again after each change.

import { drawComposer } from "./composer.js";
import { watchServer } from "./connection.js";
import { clear, undoClear } from "./conversation.js";
import { byId } from "./dom.js";
import { drawLog } from "./log.js";
import { changed, onChange, state } from "./state.js";
import { drawTimeline } from "./timeline.js";

function draw() {
  drawLog();
  drawTimeline(state.turns.at(-1)?.reply);
  drawComposer();
  byId("colours").checked = state.showsColours;
  byId("clear").disabled = state.turns.length === 0;
  byId("cleared").hidden = state.clearedTurns.length === 0;
}

// The second click of a double click would land on whatever the first one put under the pointer.
function ignoreSecondClick(event) {
  if (event.detail > 1 && event.target.closest("button")) {
    event.preventDefault();
    event.stopPropagation();
  }
}

document.addEventListener("click", ignoreSecondClick, { capture: true });

byId("colours").addEventListener("change", (event) => {
  state.showsColours = event.target.checked;
  changed();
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
