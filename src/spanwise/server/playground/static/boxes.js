// Draws the boxes that CogAgent and GLM-4V write, as [[left,top,right,bottom]] in thousandths, over their image.

import { element, picture } from "./page.js";

// The start of an operation, or a box: as an argument, as in CLICK(box=[[86,120,300,150]]), or else in GLM-4V's own
// form of three digits each, which a matrix in the reply is unlikely to have.
const MENTION = /\b([A-Z_]+)\(|box\s*=\s*\[\[(\s*\d+\s*(?:,\s*\d+\s*){3})\]\]|\[\[(\d{3}(?:,\d{3}){3})\]\]/g;

export function boxesIn(text) {
  const boxes = [];
  let name = "";
  for (const [, operation, argument, bare] of text.matchAll(MENTION)) {
    const corners = (argument ?? bare)?.split(",").map(Number);
    if (operation) name = operation;
    else if (corners.every((corner) => corner <= 1000)) boxes.push({ name, corners });
  }
  return boxes;
}

export function withBoxes(image, boxes) {
  const nodes = boxes.map(({ name, corners: [x1, y1, x2, y2] }) => {
    const [left, top] = [Math.min(x1, x2), Math.min(y1, y2)];
    const node = element("div", "box", element("span", "", name));
    const place = { left, top, width: Math.abs(x2 - x1), height: Math.abs(y2 - y1) };
    for (const [side, thousandths] of Object.entries(place)) node.style[side] = `${thousandths / 10}%`;
    // The name keeps within the picture.
    node.classList.toggle("high", top < 120);
    node.classList.toggle("right", left > 600);
    return node;
  });
  return element("figure", "boxed", picture(image), ...nodes);
}
