// Files that are picked, dropped or pasted.

import { showError } from "./page.js";

const takers = new Map();

/** Calls `take` with the files that are picked in this form, or dropped or pasted while it is in view. */
export function onFiles(form, take) {
  const { files, browse } = form.elements;
  takers.set(form, (given) =>
    Promise.resolve([...given])
      .then(take)
      .catch(showError),
  );
  browse.onclick = () => files.click();
  files.onchange = () => {
    takers.get(form)(files.files);
    files.value = "";
  };
}

export function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read. Choose files, and not a folder.`));
    reader.readAsDataURL(file);
  });
}

export async function readImage(file) {
  if (!file.type.startsWith("image/")) throw new Error(`${file.name} cannot be read as an image.`);
  return { name: file.name, url: await dataUrl(file) };
}

const formInView = () => [...takers.keys()].find((form) => !form.closest("section").hidden);

for (const kind of ["dragover", "dragleave", "drop"]) {
  addEventListener(kind, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault(); // or the browser would leave the page for the file
    const form = formInView();
    form?.classList.toggle("dropping", kind === "dragover");
    if (kind !== "drop") return;
    if (form) takers.get(form)(event.dataTransfer.files);
    else showError(new Error("This view takes no files. Paste their text instead."));
  });
}

addEventListener("paste", (event) => {
  const [form, { files, types }] = [formInView(), event.clipboardData];
  // Office programs copy a picture of the text along with the text.
  if (!form || !files.length || types.includes("text/rtf")) return;
  event.preventDefault();
  takers.get(form)(files);
});
