// A markdown-it block rule for code, drawings and formulas that came without a fence. No mark counts within them.

// Lines that no prose has: a definition, an opening brace, a comment, Python's prompt, and the head of a diff.
const CODE = /^(def|class) \w.*:$|\{$|^\/\*|^>>> |^@@ |^--- \S/;
const MARKDOWN = /^([-*>]|\d+[.)]|#{2,})\s|^\||^\*\*\w/;
const FENCE = /^(```|~~~)/;
const FORMULA_START = /^(\$\$|\\\[|\\begin\{)/;
const FORMULA_END = /\$\$|\\\]|\\end\{/;

export function unfenced(state, start, end, silent) {
  // A silent call asks whether the block interrupts a paragraph, which only a formula does.
  if (silent) {
    return opensFormula(state, start);
  }
  if (opensFormula(state, start)) {
    state.line = endOfFormula(state, start, end);
  } else if (opensCode(state, start, end)) {
    state.line = endOfCode(state, start, end);
  } else {
    return false;
  }
  const token = state.push("unfenced", "pre", 0);
  token.content = state.getLines(start, state.line, state.blkIndent, false);
  return true;
}

// The text of a line, without its indentation or the marks of the list or quote that it is in.
export function lineAt(state, line) {
  return state.src.slice(state.bMarks[line] + state.tShift[line], state.eMarks[line]).trimEnd();
}

export function isBlank(state, line) {
  return line < 0 || line >= state.lineMax || state.isEmpty(line);
}

// It is negative where a line has left the list or quote.
function indentationOf(state, line) {
  return state.sCount[line] - state.blkIndent;
}

function goesOn(state, line, end) {
  return line < end && !isBlank(state, line) && indentationOf(state, line) >= 0 && !FENCE.test(lineAt(state, line));
}

// A formula that ends on its first line is safe in a paragraph.
function opensFormula(state, line) {
  const text = lineAt(state, line);
  return FORMULA_START.test(text) && !FORMULA_END.test(text.slice(2));
}

function endOfFormula(state, start, end) {
  let line = start + 1;
  for (; goesOn(state, line, end); line += 1) {
    if (FORMULA_END.test(lineAt(state, line))) {
      return line + 1;
    }
  }
  return line;
}

// Looks through the lines that would otherwise make a paragraph.
function opensCode(state, start, end) {
  // A block that is indented as a whole is Markdown's own kind of code.
  if (indentationOf(state, start) >= 4) {
    return false;
  }
  // Prose in a list is often indented by a little more than it needs.
  const deep = state.level > 0 ? 4 : 2;
  for (let line = start; goesOn(state, line, end); line += 1) {
    const text = lineAt(state, line);
    if (indentationOf(state, line) === 0 && text.startsWith("-") && lineAt(state, line + 1).startsWith("+")) {
      return true; // a diff
    }
    if (MARKDOWN.test(text) || opensFormula(state, line)) {
      return false;
    }
    if (CODE.test(text) || (line > start && indentationOf(state, line) >= deep)) {
      return true;
    }
  }
  return false;
}

// Code goes on past blank lines if what follows them is indented.
function endOfCode(state, start, end) {
  let line = start + 1;
  while (true) {
    const next = state.skipEmptyLines(line);
    if (!goesOn(state, next, end) || (next > line && indentationOf(state, next) === 0)) {
      return line;
    }
    line = next + 1;
  }
}
