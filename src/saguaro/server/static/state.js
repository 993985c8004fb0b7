// What the page remembers. It is kept in the tab's session storage, so it outlives a reload but not the tab.

import { byId } from "./dom.js";

// The number is the version of what is saved. A field may be added under it, if it has a default.
const STORAGE_NAME = "saguaro-1";
const SAVE_DELAY_MS = 500;

export const state = {
  // A turn is { question, pictures, reply, earlierReplies, isForgotten }. A picture is { name, url }.
  // The earlier replies are those that a retry replaced.
  // A forgotten turn is shown, but not sent to the model.
  turns: [],
  // What Clear removed, for Undo.
  clearedTurns: [],
  unsent: "",
  unsentPictures: [],
  canSee: false,
  key: "",
  // The name of the model that answers, where the server has several.
  model: "",
  showsColours: false,
  showsPlainText: false,
  ...load(),
};

for (const turn of [...state.turns, ...state.clearedTurns]) {
  turn.earlierReplies ??= [];
  turn.pictures ??= [];
}

let draw = null;
let pendingDraw = null;
let pendingSave = null;

export function onChange(listener) {
  draw = listener;
}

// Call this after changing the state. Many changes in a row cost one drawing and one save.
export function changed() {
  pendingSave ??= setTimeout(save, SAVE_DELAY_MS);
  pendingDraw ??= requestAnimationFrame(() => {
    pendingDraw = null;
    draw();
  });
}

function load() {
  try {
    return JSON.parse(sessionStorage.getItem(STORAGE_NAME));
  } catch {
    return null;
  }
}

function save() {
  pendingSave = null;
  try {
    sessionStorage.setItem(STORAGE_NAME, JSON.stringify(state));
    byId("unsaved").hidden = true;
  } catch {
    // The storage is full, or the browser forbids it.
    byId("unsaved").hidden = false;
  }
}

window.addEventListener("pagehide", save);

// If the chat cannot be saved, the browser asks before it leaves the page.
window.addEventListener("beforeunload", (event) => {
  save();
  if (!byId("unsaved").hidden && (state.turns.length > 0 || state.unsent || state.unsentPictures.length > 0)) {
    event.preventDefault();
  }
});
