// A markdown-it plugin for the marks within a line. Models write sums, code and paths without backticks, so a
// character counts as a mark only where it can hardly be anything else. In doubt, it is shown.

// What may stand before the stars that open emphasis, and what may not follow them: "2*3*4" and "*.py" are text.
const BEFORE_OPENING = /(^|[\s([“‘"'«—–：，。；（、*~])$/u;
const NOT_AFTER_OPENING = /^[.,;:/=)\]]/;
// What may not follow the stars that close it: "*a*b", "*test*.py" and "*p = (int*)q" are text.
const NOT_AFTER_CLOSING = /^([.)]?[\p{L}\p{N}]|\)?[(_&>])/u;
// A star between quotes is a wildcard.
const QUOTED = /^(["'])\1$/;
// These scripts put no spaces around a bold word, or none before its ending.
const UNSPACED = /[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Hangul}\p{sc=Thai}]/u;

export function inlineMarks(markdown) {
  // An image becomes a link, and "&amp;" stays as it was written.
  markdown.disable(["image", "entity"]);
  markdown.inline.State = withStrictEmphasis(markdown.inline.State);
  markdown.inline.ruler.at("escape", keepBackslash);
  markdown.inline.ruler.at("newline", keepIndentation);
  markdown.inline.ruler.before("link", "bracket", keepBracket);
  markdown.normalizeLinkText = (address) => address;
}

function withStrictEmphasis(State) {
  return class extends State {
    scanDelims(start, canSplitWord) {
      const run = super.scanDelims(start, canSplitWord);
      const end = start + run.length;
      const before = this.src.charAt(start - 1);
      const after = this.src.slice(end, end + 2);
      // Underscores belong to names, such as __init__, far more often than they mean emphasis.
      const isMark = this.src[start] !== "_" && !QUOTED.test(before + after.charAt(0));
      const needsNoSpace = (neighbour) => run.length > 1 && UNSPACED.test(neighbour);
      const opens = (BEFORE_OPENING.test(before) || needsNoSpace(before)) && !NOT_AFTER_OPENING.test(after);
      const closes = !NOT_AFTER_CLOSING.test(after) || needsNoSpace(after.charAt(0));
      return {
        length: run.length,
        can_open: run.can_open && isMark && opens,
        can_close: run.can_close && isMark && closes,
      };
    }
  };
}

// A backslash keeps the next character from being a mark, and stays itself, as LaTeX, paths and regexes need.
function keepBackslash(state, silent) {
  if (state.src[state.pos] !== "\\") {
    return false;
  }
  return takeAsText(state, silent, state.src[state.pos + 1] === "\n" ? 1 : 2);
}

// The style sheet shows a paragraph's line breaks and spaces as they are.
function keepIndentation(state, silent) {
  return state.src[state.pos] === "\n" && takeAsText(state, silent, 1);
}

// A link has a label and an address and no more. Thus "handlers[0]()" is text, and no title hides behind hover.
function keepBracket(state, silent) {
  const link = /\[(?:[^[\]]|\[[^[\]]*\])+\]\([^\s)]\S*?\)/y;
  link.lastIndex = state.pos;
  return state.src[state.pos] === "[" && !link.test(state.src) && takeAsText(state, silent, 1);
}

// A silent rule is only asked how far it reaches.
function takeAsText(state, silent, length) {
  const end = Math.min(state.pos + length, state.posMax);
  if (!silent) {
    state.pending += state.src.slice(state.pos, end);
  }
  state.pos = end;
  return true;
}
