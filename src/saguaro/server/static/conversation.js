// All that can happen to the chat: send, stop, retry, clear and undo. Nothing here draws.

import { streamChat } from "./api.js";
import { addChunk, emptyReply, hasText } from "./reply.js";
import { changed, state } from "./state.js";

// The AbortController of the reply in progress, if there is one.
let running = null;

// A reply that was running when the page was left cannot go on.
for (const turn of [...state.turns, ...state.clearedTurns]) {
  if (turn.reply.ending === null) {
    endReply(turn, "stopped");
  }
}

export function isRunning() {
  return running !== null;
}

export function send(question) {
  const pictures = state.unsentPictures.splice(0);
  state.turns.push({ question, pictures, reply: emptyReply(), earlierReplies: [], isForgotten: false });
  answerLastTurn(rememberedTurns());
}

export function stop() {
  running?.abort();
}

export function retry() {
  answerLastTurn(rememberedTurns());
}

// Makes room in the model's context by leaving out the older half of the chat, and more if that is too little.
export async function retryWithLess() {
  let history = rememberedTurns();
  let ending;
  do {
    history = history.slice(Math.ceil(history.length / 2));
    ending = await answerLastTurn(history);
  } while (ending === "overflow");
}

export function rememberAll() {
  for (const turn of state.turns) {
    turn.isForgotten = false;
  }
  changed();
}

export function takeBack() {
  returnToBox(state.turns.pop());
}

function returnToBox(turn) {
  state.unsentPictures.unshift(...turn.pictures);
  putInBox(turn.question);
}

// Puts a text in front of whatever is typed in the box.
export function putInBox(text) {
  state.unsent = state.unsent ? `${text}\n\n${state.unsent}` : text;
  changed();
}

// A question that still waits for its answer moves to the box, to open the next chat.
export function clear() {
  stop();
  const last = state.turns.at(-1);
  if (last && !isAnswered(last)) {
    returnToBox(last);
  }
  state.clearedTurns.push(...state.turns);
  state.turns = [];
  changed();
}

export function undoClear() {
  const last = state.clearedTurns.at(-1);
  // The question that Clear put in the box leaves it again, unless it has been edited.
  if (last && !isAnswered(last) && `${state.unsent}\n\n`.startsWith(`${last.question}\n\n`)) {
    state.unsent = state.unsent.slice(`${last.question}\n\n`.length);
    state.unsentPictures = state.unsentPictures.filter(({ url }) => !last.pictures.some((own) => own.url === url));
  }
  state.turns.unshift(...state.clearedTurns);
  state.clearedTurns = [];
  changed();
}

export function isAnswered(turn) {
  return turn.reply.answer.trim() !== "";
}

// The earlier turns that go to the model. Many templates refuse two questions in a row, so unanswered ones stay out.
export function rememberedTurns() {
  const earlier = state.turns.slice(0, -1);
  return earlier.filter((turn) => !turn.isForgotten && isAnswered(turn));
}

function messagesFor(history, last) {
  const messages = [];
  for (const turn of history) {
    messages.push(questionOf(turn));
    messages.push({ role: "assistant", content: turn.reply.answer });
  }
  messages.push(questionOf(last));
  return messages;
}

function questionOf({ question, pictures }) {
  const parts = pictures.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: parts.length > 0 ? [...parts, { type: "text", text: question }] : question };
}

// Asks for a reply to the last question, after the turns of `history`, and says how it ended.
async function answerLastTurn(history) {
  if (running) {
    return null;
  }
  const turn = state.turns.at(-1);
  if (hasText(turn.reply)) {
    turn.earlierReplies.push(turn.reply);
  }
  turn.reply = emptyReply();
  running = new AbortController();
  changed();
  let ending;
  let problem = "";
  try {
    ending = await receive(turn, history, running.signal);
  } catch (failure) {
    ending = running.signal.aborted ? "stopped" : (failure.kind ?? "failed");
    problem = running.signal.aborted ? "" : failure.message;
  }
  endReply(turn, ending, problem);
  running = null;
  changed();
  return ending;
}

// Fills the turn's reply from the stream, and says how it ended.
async function receive(turn, history, signal) {
  const leftOut = rememberedTurns().filter((earlier) => !history.includes(earlier));
  let ending = "done";
  for await (const chunk of streamChat(messagesFor(history, turn), signal)) {
    signal.throwIfAborted();
    const hadText = hasText(turn.reply);
    addChunk(turn.reply, chunk);
    // Nothing is given up for a reply until its first text has come, so a request that fails changes nothing.
    if (!hadText && hasText(turn.reply)) {
      forgetUpTo(leftOut.at(-1));
      state.clearedTurns = [];
    }
    changed();
    if (chunk.choices[0]?.finish_reason === "length") {
      ending = "length";
    }
  }
  return ending;
}

// With no turn given, nothing is forgotten.
function forgetUpTo(last) {
  for (const turn of state.turns.slice(0, state.turns.indexOf(last) + 1)) {
    turn.isForgotten = true;
  }
}

function endReply(turn, ending, problem = "") {
  // A retry that brought nothing gives its place back to the reply before it.
  if (!hasText(turn.reply) && turn.earlierReplies.length > 0) {
    turn.reply = turn.earlierReplies.pop();
    turn.reply.retryProblem = ending === "stopped" ? "" : problem || "The model gave no answer.";
  } else {
    turn.reply.ending = ending;
    turn.reply.problem = problem;
  }
}
