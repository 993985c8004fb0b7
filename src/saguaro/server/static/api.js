// Talks to the server. Whatever goes wrong comes out as a Failure, in words fit to show.

import { state } from "./state.js";

const PATIENCE_MS = 10_000;

// The kind is "key", "overflow", "long message" (an overflow with no chat before the message) or "failed".
export class Failure extends Error {
  constructor(message, kind = "failed") {
    super(message);
    this.kind = kind;
  }
}

export async function getJson(path) {
  const response = await request(path, { signal: AbortSignal.timeout(PATIENCE_MS) });
  try {
    return await response.json();
  } catch {
    throw new Failure("The server's answer could not be read.");
  }
}

// Yields the chunks of a reply as they come.
export async function* streamChat(messages, signal) {
  const body = JSON.stringify({ model: state.model || undefined, messages, stream: true, timeline: true });
  const explain = (error) => refusal(error, messages);
  const response = await request("v1/chat/completions", { method: "POST", body, signal }, explain);
  try {
    for await (const line of lines(response)) {
      // Other lines only part the events, or keep the connection alive.
      if (!line.startsWith("data:")) {
        continue;
      }
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") {
        return;
      }
      const chunk = JSON.parse(data);
      if (chunk.error) {
        throw explain(chunk.error);
      }
      yield chunk;
    }
  } catch (error) {
    if (error instanceof Failure) {
      throw error;
    }
  }
  // The stream broke, was garbled, or ended without its last event.
  throw new Failure("The connection to the server was lost.");
}

// `explain` turns the server's error into a Failure.
async function request(path, options, explain = refusal) {
  const headers = { "Content-Type": "application/json", ...authorization() };
  let response;
  try {
    response = await fetch(path, { ...options, headers });
  } catch {
    throw new Failure("The server cannot be reached.");
  }
  if (response.ok) {
    return response;
  }
  if (response.status === 401) {
    throw new Failure("The server wants its API key.", "key");
  }
  // A proxy in front of the server may answer in HTML.
  const body = await response.json().catch(() => null);
  if (body?.error?.message) {
    throw explain(body.error);
  }
  throw new Failure(`The server is not available (HTTP ${response.status}).`);
}

function refusal(error, messages = []) {
  if (error.code !== "context_length_exceeded") {
    return new Failure(`The server says: ${error.message}`);
  }
  // These are OpenAI's words, which the server keeps to.
  const [, tokens] = error.message.match(/maximum context length is (\d+)/) ?? [];
  const limit = tokens ? ` Its context holds ${Number(tokens).toLocaleString("en")} tokens.` : "";
  if (messages.length === 1) {
    return new Failure(`This message by itself is too long for the model.${limit}`, "long message");
  }
  return new Failure(`The chat is too long for the model.${limit}`, "overflow");
}

function authorization() {
  // No header can carry a control character, so a key with one is as good as none.
  if (!state.key || /\p{Control}/u.test(state.key)) {
    return {};
  }
  // A header holds bytes, and the server compares them with its key in UTF-8.
  const bytes = new TextEncoder().encode(state.key);
  const key = Array.from(bytes, (byte) => String.fromCharCode(byte)).join("");
  return { Authorization: `Bearer ${key}` };
}

async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { value, done } = await reader.read();
    if (done) {
      return;
    }
    const pieces = (unfinished + value).split("\n");
    unfinished = pieces.pop();
    yield* pieces;
  }
}
