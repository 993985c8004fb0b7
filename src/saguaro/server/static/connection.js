// Shows which server this is and how it is doing, and asks for its key.

import { getJson } from "./api.js";
import { byId, setText } from "./dom.js";
import { changed, state } from "./state.js";

const CHECK_EVERY_MS = 2000;
const DEGRADED = "The server is degraded: its speculator is restarting. Replies still come, but more slowly.";
const MODES = {
  ssd: "This server runs SSD.",
  sd: "This server runs ordinary speculative decoding: draft and target take turns, so there are no hits or misses.",
  ar: "This server runs without a draft: the target writes one token a round.",
};

// The server may be restarted at any time, with another model, mode or key.
export async function watchServer() {
  if (!document.hidden) {
    await check();
  }
  setTimeout(watchServer, CHECK_EVERY_MS);
}

async function check() {
  const triedKey = state.key;
  try {
    showHealth(await getJson("health"));
    const models = await getJson("v1/models");
    setText(byId("model"), models.data[0].id);
    hideKeyForm();
  } catch (failure) {
    if (failure.kind !== "key") {
      setText(byId("health"), failure.message);
    } else if (triedKey === state.key) {
      showKeyForm();
    }
  }
}

function showHealth(health) {
  setText(byId("mode"), `mode ${health.mode}`);
  setText(byId("mode-meaning"), MODES[health.mode] ?? "");
  setText(byId("health"), health.status === "degraded" ? DEGRADED : "");
}

function showKeyForm() {
  setText(byId("key-problem"), state.key ? "That is not this server's key." : "");
  if (byId("unlock").hidden) {
    byId("unlock").hidden = false;
    // Taking the focus in the middle of a message would send the rest of it into the wrong field.
    if (!state.unsent) {
      byId("key").focus();
    }
  }
}

function hideKeyForm() {
  if (!byId("unlock").hidden) {
    byId("unlock").hidden = true;
    byId("key").value = "";
    byId("message").focus();
  }
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  state.key = byId("key").value.trim();
  changed();
  setText(byId("key-problem"), "");
  // If the key is wrong, typing again replaces it.
  byId("key").select();
  check();
});
