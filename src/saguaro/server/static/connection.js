// Shows which server this is and how it is doing, and asks for its key.

import { getJson } from "./api.js";
import { byId, setText } from "./dom.js";
import { changed, state } from "./state.js";

const CHECK_EVERY_MS = 2000;
const DEGRADED = "The server is degraded: its speculator is restarting. Replies still come, but more slowly.";
const NOT_LOADED = { loading: "loading", unloaded: "loads at your first message" };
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
    const health = await getJson("health");
    showHealth(health.models?.[state.model] ?? health);
    showModels((await getJson("v1/models")).data);
    hideKeyForm();
  } catch (failure) {
    if (failure.kind !== "key") {
      setText(byId("health"), failure.message);
    } else if (triedKey === state.key) {
      showKeyForm();
    }
  }
}

function showModels(models) {
  // Of a model that has not been described yet, nothing is known.
  const chats = ({ capabilities = [] }) => capabilities.length === 0 || capabilities.includes("completion");
  const names = models.filter(chats).map((model) => model.id);
  const select = byId("models");
  if (JSON.stringify(names) !== JSON.stringify(Array.from(select.options, (option) => option.value))) {
    select.replaceChildren(...names.map((name) => new Option(name, name)));
  }
  // A lone model goes unnamed, so that a restart with another one needs no reload.
  const usual = models.length > 1 ? (names[0] ?? "") : "";
  const chosen = usual && names.includes(state.model) ? state.model : usual;
  const canSee = Boolean(models.find(({ id }) => id === (chosen || names[0]))?.capabilities?.includes("vision"));
  if (chosen !== state.model || canSee !== state.canSee) {
    Object.assign(state, { model: chosen, canSee });
    changed();
  }
  select.value = chosen;
  select.hidden = names.length < 2;
  setText(byId("model"), select.hidden ? (names[0] ?? "no model that chats") : "");
}

function showHealth(health) {
  setText(byId("mode"), health.mode ? `mode ${health.mode}` : (NOT_LOADED[health.status] ?? ""));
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

byId("models").addEventListener("change", (event) => {
  state.model = event.target.value;
  changed();
  check();
});

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  state.key = byId("key").value.trim();
  changed();
  setText(byId("key-problem"), "");
  // If the key is wrong, typing again replaces it.
  byId("key").select();
  check();
});
