// Turns a reply's Markdown into elements. HTML in it stays text, and nothing in it loads anything.

import { blockMarks } from "./block-marks.js";
import { copy } from "./copy.js";
import { byId } from "./dom.js";
import { inlineMarks } from "./inline-marks.js";
import MarkdownIt from "./vendor/markdown-it.esm.min.mjs";

const markdown = new MarkdownIt({ html: false }).use(blockMarks).use(inlineMarks);
const { rules } = markdown.renderer;
const { escapeHtml } = markdown.utils;

markdown.validateLink = (address) => /^(https?:\/\/|mailto:)/i.test(address);

rules.fence = codeBlock;
rules.code_block = codeBlock;
rules.unfenced = (tokens, index) => `<pre class="unfenced">${escapeHtml(tokens[index].content)}</pre>`;
// The library leaves these out of a list without blank lines, which would change its shape as it grows.
rules.paragraph_open = () => "<p>";
rules.paragraph_close = () => "</p>";
rules.list_item_open = itemWithItsOwnMark;
rules.link_open = linkInNewTab;
rules.link_close = (tokens, index) => (isAutolink(tokens[index]) ? "</a>&gt;" : "</a>");
rules.th_open = alignedCell;
rules.td_open = alignedCell;

export function renderMarkdown(text) {
  const template = document.createElement("template");
  template.innerHTML = markdown.render(text);
  return [...template.content.children];
}

function codeBlock(tokens, index) {
  const { info, content } = tokens[index];
  return `<figure class="code">
    <figcaption><span>${escapeHtml(info.trim())}</span><button class="copy">Copy</button></figcaption>
    <pre><code>${escapeHtml(content)}</code></pre>
  </figure>`;
}

// A browser would count the items by itself, and draw a dot for what may be a minus.
function itemWithItsOwnMark(tokens, index) {
  const { info: number, markup } = tokens[index];
  if (number) {
    return `<li value="${Number(number)}">`;
  }
  return markup === "-" ? '<li class="dash">' : "<li>";
}

function linkInNewTab(tokens, index, options) {
  tokens[index].attrSet("target", "_blank");
  tokens[index].attrSet("rel", "noreferrer");
  const tag = markdown.renderer.renderToken(tokens, index, options);
  return isAutolink(tokens[index]) ? `&lt;${tag}` : tag;
}

// An address in angle brackets keeps them, as the author of a commit needs.
function isAutolink(token) {
  return token.markup === "autolink";
}

// The library aligns a table's cell with a style attribute, which the page's security policy forbids.
function alignedCell(tokens, index) {
  const cell = tokens[index];
  const style = cell.attrGet("style") ?? "text-align:left";
  const side = style.replace("text-align:", "");
  return `<${cell.tag} align="${side}">`;
}

byId("log").addEventListener("click", (event) => {
  if (event.target.matches(".code .copy")) {
    const code = event.target.closest(".code").querySelector("code").textContent;
    // With its last newline, a command would run as soon as it was pasted into a terminal.
    copy(code.replace(/\n$/, ""), event.target);
  }
});
