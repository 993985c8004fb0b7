// The chat. Text from the model or the user only ever becomes textContent.
import { Timeline } from "./timeline.js";

const [log, message, send, error, unlock, key] = ["log", "message", "send", "error", "unlock", "key"].map((id) =>
  document.getElementById(id),
);
let history = [];
let running = null; // the AbortController of the answer in progress

function append(parent, tag, className, text = "") {
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  const child = parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
  if (atEnd) log.scrollTop = log.scrollHeight;
  return child;
}

async function call(path, options = {}) {
  const response = await fetch(path, { ...options, headers: key.value ? { Authorization: `Bearer ${key.value}` } : {} });
  if (response.status === 401) {
    unlock.hidden = false;
    key.select();
  }
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const parts = (unread + read.value).split("\n\n");
    unread = parts.pop();
    for (const data of parts.map((part) => part.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("the connection was lost");
}

async function answer(text) {
  const [asked, answered] = [append(log, "p", "user", text), append(log, "p", "assistant")];
  const [turns, timeline] = [history, new Timeline()];
  const question = { role: "user", content: text };
  const body = JSON.stringify({ messages: [...turns, question], stream: true, timeline: true });
  let content = "";
  try {
    for await (const event of events(await call("v1/chat/completions", { method: "POST", body, signal: running.signal }))) {
      content += event.choices[0].delta.content ?? "";
      if (!event.timeline) continue;
      for (const token of event.timeline.tokens) append(answered, "span", token.origin, token.text);
      timeline.add(event.timeline);
    }
  } catch (failure) {
    if (failure.name !== "AbortError") error.textContent = failure.message;
  }
  if (answered.hasChildNodes()) {
    turns.push(question, { role: "assistant", content });
  } else {
    // Nothing came, so the message goes back to be sent again.
    asked.remove();
    answered.remove();
    message.value ||= text;
  }
}

async function connect() {
  try {
    const [models, health] = await Promise.all(["v1/models", "health"].map(async (path) => (await call(path)).json()));
    document.getElementById("model").textContent = `${models.data[0].id}, mode ${health.mode}`;
    error.textContent = "";
    unlock.hidden = true;
    message.focus();
  } catch (failure) {
    error.textContent = unlock.hidden || key.value ? failure.message : "";
  }
}

document.getElementById("ask").addEventListener("submit", async (event) => {
  event.preventDefault();
  const text = message.value.trim();
  if (running) return running.abort();
  if (!text) return;
  [running, send.textContent, message.value, error.textContent] = [new AbortController(), "Stop", "", ""];
  await answer(text);
  [running, send.textContent] = [null, "Send"];
});
message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) message.form.requestSubmit();
});
document.addEventListener("keydown", (event) => event.key === "Escape" && running?.abort());
document.getElementById("clear").addEventListener("click", () => {
  running?.abort();
  history = [];
  log.replaceChildren();
  message.focus();
});
unlock.addEventListener("submit", (event) => {
  event.preventDefault();
  connect();
});
connect();
