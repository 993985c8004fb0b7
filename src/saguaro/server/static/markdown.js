// Turns a reply's Markdown into elements. HTML in it stays text, and nothing in it loads anything.

import { copy } from "./copy.js";
import { byId } from "./dom.js";
import MarkdownIt from "./vendor/markdown-it.esm.min.mjs";

const markdown = new MarkdownIt({ html: false, breaks: true });
const { rules } = markdown.renderer;
const { escapeHtml } = markdown.utils;

// An image becomes a link, and "&amp;" stays as it was written.
markdown.disable(["image", "entity"]);
markdown.validateLink = (address) => /^(https?:\/\/|mailto:)/i.test(address);

rules.fence = codeBlock;
rules.code_block = codeBlock;
rules.link_open = linkInNewTab;
rules.th_open = alignedCell;
rules.td_open = alignedCell;

export function renderMarkdown(text) {
  const template = document.createElement("template");
  template.innerHTML = markdown.render(text);
  return [...template.content.children];
}

function codeBlock(tokens, index) {
  const { info, content } = tokens[index];
  const [language] = info.trim().split(/\s/);
  return `<figure class="code">
    <figcaption><span>${escapeHtml(language)}</span><button class="copy">Copy</button></figcaption>
    <pre><code>${escapeHtml(content)}</code></pre>
  </figure>`;
}

function linkInNewTab(tokens, index, options) {
  tokens[index].attrSet("target", "_blank");
  tokens[index].attrSet("rel", "noreferrer");
  return markdown.renderer.renderToken(tokens, index, options);
}

// The library aligns a table's cell with a style attribute, which the page's security policy forbids.
function alignedCell(tokens, index) {
  const cell = tokens[index];
  const style = cell.attrGet("style") ?? "text-align:left";
  const side = style.replace("text-align:", "");
  return `<${cell.tag} align="${side}">`;
}

byId("log").addEventListener("click", (event) => {
  if (event.target.matches(".copy")) {
    const code = event.target.closest(".code").querySelector("code").textContent;
    // With its last newline, a command would run as soon as it was pasted into a terminal.
    copy(code.replace(/\n$/, ""), event.target);
  }
});
