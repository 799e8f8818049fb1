// Renders Markdown. markdown-it only parses: the nodes are built here from its tokens, so no text is ever read as HTML.

import { copyButton, element } from "./page.js";
import MarkdownIt from "./vendor/markdown-it.esm.min.mjs";

const parser = new MarkdownIt({ html: false, linkify: true });
parser.linkify.set({ fuzzyLink: false }); // or setup.py would be a link
parser.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url);

function link(href, ...children) {
  return Object.assign(element("a", "", ...children), { href, target: "_blank", rel: "noopener noreferrer" });
}

function codeBlock({ content, info }) {
  const code = element("code", "", content.replace(/\n$/, ""));
  const bar = element(
    "div",
    "",
    element("span", "", info.trim()),
    copyButton("Copy code", () => code.textContent),
  );
  return element("div", "code", bar, element("pre", "", code));
}

function leaf(token) {
  switch (token.type) {
    case "inline":
      return build(token.children);
    case "fence":
    case "code_block":
      return codeBlock(token);
    case "code_inline":
      return element("code", "", token.content);
    case "image": // to fetch it would tell its host whatever the model put in the URL
      return link(token.attrGet("src"), `Image: ${token.content || token.attrGet("src")}`);
    case "softbreak":
    case "hardbreak":
      return element("br");
    case "hr":
      return element("hr");
    default:
      return token.content;
  }
}

function container(token) {
  const node = token.tag === "a" ? link(token.attrGet("href")) : element(token.tag);
  if (token.attrGet("title")) node.title = token.attrGet("title");
  if (token.attrGet("start") !== null) node.start = token.attrGet("start");
  if (token.attrGet("style")) node.style.textAlign = token.attrGet("style").split(":")[1];
  return node;
}

function build(tokens) {
  const open = [new DocumentFragment()];
  for (const token of tokens.filter(({ hidden }) => !hidden)) {
    if (token.nesting > 0) open.push(open.at(-1).appendChild(container(token)));
    else if (token.nesting < 0) open.pop();
    else open.at(-1).append(leaf(token));
  }
  return open[0];
}

/** Shows `text` in `node`. Blocks that are unchanged stay, with any selection in them, while a reply streams. */
export function showMarkdown(node, text) {
  const [before, after] = [[...node.childNodes], [...build(parser.parse(text, {})).childNodes]];
  for (const [at, block] of after.entries()) {
    if (!before[at]) node.append(block);
    else if (!before[at].isEqualNode(block)) before[at].replaceWith(block);
  }
  for (const block of before.slice(after.length)) block.remove();
}
