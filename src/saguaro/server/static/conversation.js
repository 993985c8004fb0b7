// All that can happen to the chat: send, stop, retry, clear and undo. Nothing here draws.

import { streamChat } from "./api.js";
import { addChunk, emptyReply, hasText } from "./reply.js";
import { changed, state } from "./state.js";

// The AbortController of the reply in progress, if there is one.
let running = null;

// A reply that was running when the page was left cannot go on.
for (const { reply } of [...state.turns, ...state.clearedTurns]) {
  reply.ending ??= "stopped";
}

export function isRunning() {
  return running !== null;
}

export function send(question) {
  state.turns.push({ question, reply: emptyReply(), isForgotten: false });
  state.clearedTurns = [];
  answerLastTurn();
}

export function stop() {
  running?.abort();
}

export function retry() {
  answerLastTurn();
}

// Makes room in the model's context by forgetting the older half of the chat, and more if that is too little.
export async function retryWithLess() {
  const turn = state.turns.at(-1);
  do {
    forgetOlderHalf();
    await answerLastTurn();
  } while (turn.reply.ending === "overflow" && rememberedTurns().length > 0);
}

// Moves the last question back to the box, in front of whatever is typed there.
export function takeBack() {
  const { question } = state.turns.pop();
  state.unsent = state.unsent ? `${question}\n\n${state.unsent}` : question;
  changed();
}

export function clear() {
  stop();
  state.clearedTurns = state.turns;
  state.turns = [];
  changed();
}

export function undoClear() {
  state.turns = state.clearedTurns;
  state.clearedTurns = [];
  changed();
}

// The earlier turns that go to the model. Many templates refuse two questions in a row, so unanswered ones stay out.
export function rememberedTurns() {
  const earlier = state.turns.slice(0, -1);
  return earlier.filter((turn) => !turn.isForgotten && turn.reply.answer);
}

function forgetOlderHalf() {
  const earlier = rememberedTurns();
  const lastToForget = earlier[Math.ceil(earlier.length / 2) - 1];
  const count = state.turns.indexOf(lastToForget) + 1;
  for (const turn of state.turns.slice(0, count)) {
    turn.isForgotten = true;
  }
}

function messagesFor(question) {
  const messages = [];
  for (const turn of rememberedTurns()) {
    messages.push({ role: "user", content: turn.question });
    messages.push({ role: "assistant", content: turn.reply.answer });
  }
  messages.push({ role: "user", content: question });
  return messages;
}

async function answerLastTurn() {
  if (running) {
    return;
  }
  const turn = state.turns.at(-1);
  const before = turn.reply;
  const reply = emptyReply();
  turn.reply = reply;
  running = new AbortController();
  changed();
  try {
    reply.ending = await receive(reply, messagesFor(turn.question), running.signal);
  } catch (failure) {
    reply.ending = running.signal.aborted ? "stopped" : (failure.kind ?? "failed");
    reply.problem = failure.message;
    // A retry that brings nothing does not cost the text of the attempt before it.
    if (!hasText(reply)) {
      turn.reply = { ...before, ending: reply.ending, problem: reply.problem };
    }
  }
  running = null;
  changed();
}

// Fills the reply from the stream, and says how it ended.
async function receive(reply, messages, signal) {
  let ending = "done";
  for await (const chunk of streamChat(messages, signal)) {
    addChunk(reply, chunk);
    changed();
    if (chunk.choices[0]?.finish_reason === "length") {
      ending = "length";
    }
  }
  return ending;
}
