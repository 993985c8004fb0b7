// A reply as plain data, built up from the chunks of the stream.

const ROUNDS_KEPT = 14;

export function emptyReply() {
  return {
    answer: "",
    reasoning: "",
    // The model's raw text, as a list of { text, origin }.
    tokens: [],
    // Null while the reply runs. Then "done", "length", "stopped", or the kind of a Failure.
    ending: null,
    problem: "",
    // Why the last retry brought nothing to take this reply's place.
    retryProblem: "",
    recentRounds: [],
    totals: { rounds: 0, tokens: 0, seconds: 0, hits: 0, misses: 0 },
  };
}

export function hasText(reply) {
  return reply.answer !== "" || reply.reasoning !== "";
}

export function addChunk(reply, chunk) {
  const delta = chunk.choices[0]?.delta;
  reply.answer += delta?.content ?? "";
  reply.reasoning += delta?.reasoning ?? "";
  if (chunk.timeline) {
    addRound(reply, chunk.timeline);
  }
}

function addRound(reply, round) {
  const previous = reply.recentRounds.at(-1);
  // The first round reads the prompt. As elsewhere in Saguaro, the figures count from its end.
  if (previous) {
    reply.totals.rounds += 1;
    reply.totals.tokens += round.tokens.length;
    reply.totals.seconds += endOf(round) - endOf(previous);
    // `hit` is null in a round that had no speculation cache.
    reply.totals.hits += Number(round.hit === true);
    reply.totals.misses += Number(round.hit === false);
  }
  reply.tokens.push(...round.tokens);
  reply.recentRounds = [...reply.recentRounds, round].slice(-ROUNDS_KEPT);
}

// A lane of a round is a list of [kind, start, end], in seconds.
export function startOf(round) {
  const [, start] = round.verifier[0];
  return start;
}

export function endOf(round) {
  const [, , end] = round.verifier.at(-1);
  return end;
}

// Parts the tokens into those of the reasoning, with the tags around it, and those of the answer.
export function partTokens(reply) {
  const parts = { reasoning: [], answer: [] };
  const raw = reply.tokens.map((token) => token.text).join("");
  const answerStart = reply.reasoning ? raw.lastIndexOf(reply.answer) : -1;
  let end = 0;
  for (const token of reply.tokens) {
    end += token.text.length;
    const part = end > answerStart ? parts.answer : parts.reasoning;
    part.push(token);
  }
  return parts;
}
