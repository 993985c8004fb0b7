// What the page remembers. It is kept in the tab's session storage, so it outlives a reload but not the tab.

import { byId } from "./dom.js";

// The number changes with the shape of the state, so that an older page's state is never read.
const STORAGE_NAME = "saguaro-1";
const SAVE_DELAY_MS = 500;

export const state = {
  // A turn is { question, reply, isForgotten }. A forgotten turn is shown, but not sent to the model.
  turns: [],
  // What Clear removed, for Undo.
  clearedTurns: [],
  unsent: "",
  key: "",
  showsColours: false,
  ...load(),
};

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
