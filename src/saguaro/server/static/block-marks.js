// A markdown-it plugin for the marks that start a line. A line counts as a heading, list, quote, rule or table only
// where it can hardly be anything else. In doubt, it is shown as it was written.

import { isBlank, lineAt, unfenced } from "./unfenced.js";

// The library drops whatever is nested beyond its own limit, so lists and quotes stop nesting well before that.
const DEEPEST_LEVEL = 40;

// Not "+", which starts a line of a sum or a diff. Not a year, nor a bare "42.", nor cron's "* * *".
const LIST_ITEM = /^([-*]|\d{1,3}[.)])\s+(?![-*](\s|$))\S/;
// Not ">= 3" or ">>> 1 + 1".
const QUOTE = /^> +\S/;
// Code as it follows a comment: "pip install", "FROM debian", another comment, a call, an assignment or a statement.
const STATEMENT = /^[a-z_]|^[A-Z]{3,} |^# |^[\w.]+(\(| = )|;$/;

export function blockMarks(markdown) {
  const { ruler } = markdown.block;
  // These would hide the line "[1]: https://…", and the "=" under a line.
  markdown.disable(["reference", "lheading"]);
  ruler.before("table", "unfenced", unfenced, { alt: ["paragraph"] });
  restrict(ruler, "list", (state, line) => state.level < DEEPEST_LEVEL && LIST_ITEM.test(lineAt(state, line)));
  restrict(ruler, "blockquote", (state, line) => state.level < DEEPEST_LEVEL && QUOTE.test(lineAt(state, line)));
  restrict(ruler, "heading", isHeading);
  restrict(ruler, "hr", isRule);
  restrict(ruler, "table", isWholeTable);
  keepFirstIndentation(ruler, "paragraph", "inline");
  keepFirstIndentation(ruler, "code", "code_block");
}

// The library has no public way to read one of its rules.
function ruleNamed(ruler, name) {
  return ruler.__rules__.find((rule) => rule.name === name);
}

function restrict(ruler, name, isMeant) {
  const { fn: rule, alt } = ruleNamed(ruler, name);
  // Called silently, a rule only says whether it would match.
  const restricted = (state, line, end, silent) =>
    rule(state, line, end, true) && isMeant(state, line, end) && rule(state, line, end, silent);
  ruler.at(name, restricted, { alt });
}

// The library strips the indentation with which a paragraph or an indented block begins.
function keepFirstIndentation(ruler, name, tokenType) {
  const { fn: rule } = ruleNamed(ruler, name);
  ruler.at(name, (state, line, end) => {
    if (!rule(state, line, end, false)) {
      return false;
    }
    const token = state.tokens.findLast((one) => one.type === tokenType);
    token.content = state.getLines(line, state.line, state.blkIndent, false).trimEnd();
    return true;
  });
}

// A single "#" also starts a comment, which the lines around it give away.
function isHeading(state, line) {
  const text = lineAt(state, line);
  if (text.endsWith(" #") || !/[^#\s]/.test(text)) {
    return false;
  }
  if (text.startsWith("##")) {
    return true;
  }
  const next = lineAt(state, state.skipEmptyLines(line + 1));
  return isBlank(state, line - 1) && !/^#\s+[a-z]/.test(text) && !STATEMENT.test(next);
}

// Among other lines, "***" is part of a drawing. "_ _ _" is a word to guess.
function isRule(state, line) {
  const text = lineAt(state, line);
  const standsAlone = isBlank(state, line - 1) && isBlank(state, line + 1);
  return /^-+$/.test(text) || (text === "***" && standsAlone);
}

// The library drops the cells that a row has beyond the header's, as when a cell holds "a || b".
function isWholeTable(state, header, end) {
  const columns = countCells(lineAt(state, header));
  for (let row = header + 2; row < end && !isBlank(state, row); row += 1) {
    if (countCells(lineAt(state, row)) > columns) {
      return false;
    }
  }
  return true;
}

function countCells(row) {
  const inner = row.replaceAll("\\|", "").replace(/^\||\|$/g, "");
  return inner.split("|").length;
}
