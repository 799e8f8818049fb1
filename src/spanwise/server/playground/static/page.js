// What every view needs of the page. Text only ever becomes text nodes.

export const byId = (id) => document.getElementById(id);

export function element(tag, className = "", ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

export function button(className, label, onclick) {
  return Object.assign(element("button", className, label), { type: "button", onclick });
}

export const picture = ({ url, name }) => Object.assign(element("img"), { src: url, alt: name });
export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
export const lines = (text) => text.split("\n").filter((line) => line.trim());

/** A bordered box of results, under a title and a note. */
export function card(title, note, ...children) {
  return element("div", "card", element("h3", "", title, " ", element("span", "", note)), ...children);
}

export function percent(share) {
  if (share > 0 && share < 0.0001) return "<0.01%";
  const margin = Math.min(share, 1 - share);
  return `${(share * 100).toFixed(margin > 0 && margin < 0.01 ? 2 : 1)}%`;
}

/** Sets how much of a node the style sheet fills or shades, from 0 to 1. */
export function shaded(node, share) {
  node.style.setProperty("--share", Math.min(1, Math.max(0, share)));
  node.classList.toggle("strong", share > 0.75);
  return node;
}

/** A table that scrolls sideways. `columns` are its headings, and each of `rows` is a heading and then cells. */
export function grid(className, columns, rows) {
  const heading = (scope, content) => Object.assign(element("th", "", content), { scope });
  const head = element("thead", "", element("tr", "", ...columns.map((name) => heading("col", name))));
  const body = rows.map(([name, ...cells]) => element("tr", "", heading("row", name), ...cells));
  return element("div", "sideways", element("table", `grid ${className}`, head, element("tbody", "", ...body)));
}

export function copyButton(label, text) {
  const node = button("quiet copy", "Copy", async () => {
    const isCopied = await copy(text());
    node.textContent = isCopied ? "Copied" : "Not allowed";
    setTimeout(() => (node.textContent = "Copy"), 1500);
  });
  node.ariaLabel = label;
  return node;
}

async function copy(text) {
  if (isSecureContext)
    return navigator.clipboard.writeText(text).then(
      () => true,
      () => false,
    );
  // Over plain HTTP from another machine there is no navigator.clipboard.
  document.oncopy = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  const isCopied = document.execCommand("copy");
  document.oncopy = null;
  return isCopied;
}

export let shownError = null;

export function showError(error) {
  shownError = error;
  byId("error").hidden = !error;
  byId("error").firstChild.textContent = error?.message ?? "";
}
