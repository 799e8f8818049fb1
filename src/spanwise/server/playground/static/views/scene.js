// Segments a satellite scene, and shows its mask over it.

import { json } from "../api.js";
import { dataUrl, onFiles } from "../files.js";
import { model, onModel } from "../models.js";
import { byId, card, element, percent, picture } from "../page.js";
import { numbers } from "../settings.js";
import { onSubmit } from "../work.js";

const MAX_BYTES = 360 << 20; // as base64, about the longest string that a browser holds
const form = byId("scene-form");
const { bands, dates, clouds, polygons } = form.elements;
let files = [];
const downloads = [];

const size = (bytes) => (bytes < 1 << 20 ? `${Math.ceil(bytes / 1024)} KiB` : `${(bytes / (1 << 20)).toFixed(1)} MiB`);
const totalSize = () => files.reduce((sum, file) => sum + file.size, 0);
const words = (field) => field.value.split(/[\s,]+/).filter(Boolean);

function options() {
  const given = numbers(form);
  for (const field of [bands, dates]) if (words(field).length) given[field.name] = words(field);
  for (const box of [clouds, polygons]) if (box.checked) given[box.name] = true;
  return given;
}

/** Each file's base64 under its name, which may tell its band and date. */
async function sceneData() {
  if (!files.length) throw new Error("There is no scene. Drop or choose its files first.");
  if (totalSize() > MAX_BYTES) {
    throw new Error(`The scene is over the ${size(MAX_BYTES)} that this page sends. Use the command spanwise segment.`);
  }
  const encoded = await Promise.all(files.map(async (file) => [file.name, (await dataUrl(file)).split(",")[1] ?? ""]));
  const data = Object.fromEntries(encoded);
  if (Object.keys(data).length < files.length) throw new Error("Two of the files have the same name. Rename one.");
  return data;
}

function download(label, name, content, type) {
  const href = URL.createObjectURL(new Blob([content], { type }));
  downloads.push(href);
  return Object.assign(element("a", "button", label), { href, download: name });
}

function classList(classes) {
  const total = classes.reduce((sum, { pixels }) => sum + pixels, 0);
  const rows = classes.map(({ name, colour, pixels, square_km }) => {
    const swatch = element("span", "swatch");
    swatch.style.background = colour ?? "none";
    const km = square_km?.toLocaleString("en", { maximumSignificantDigits: 4 });
    const area = km ? ` · ${km} km²` : "";
    const extent = element("span", "hint", `${pixels.toLocaleString("en")} pixels${area}`);
    return element(
      "li",
      "",
      element("span", "", swatch, name),
      extent,
      element("span", "value", percent(pixels / (total || 1))),
    );
  });
  return element("ul", "classes", ...rows);
}

async function segment(results, signal) {
  downloads.splice(0).forEach(URL.revokeObjectURL);
  const stem = files.length === 1 ? files[0].name.replace(/\.\w+$/, "") : "scene";
  const scene = {
    ...options(),
    data: await sceneData(),
    data_format: "b64_json",
    mask_encoding: "classes",
    preview: true,
  };
  results.append(element("p", "ending", "Segmenting…"));
  const { data } = await json("pooling", { model: model.id, data: scene }, signal).finally(() =>
    results.replaceChildren(),
  );

  const mask = Uint8Array.from(atob(data.data), (character) => character.charCodeAt(0));
  const links = [download("Download the mask", `${stem}-mask.tif`, mask, "image/tiff")];
  if (data.polygons)
    links.push(
      download("Download the polygons", `${stem}-mask.geojson`, JSON.stringify(data.polygons), "application/geo+json"),
    );
  const preview = picture({
    url: `data:image/png;base64,${data.preview}`,
    name: "The scene, with its mask drawn over it",
  });
  const warnings = data.warnings.map((warning) => element("p", "warning", warning));
  const facts = element(
    "div",
    "",
    classList(data.classes),
    element("p", "hint text", data.summary),
    element("div", "downloads", ...links),
  );
  results.append(card("Mask", "", ...warnings, element("div", "mask", preview, facts)));
}

onSubmit(form, segment, { subject: "The scene" });
onFiles(form, (given) => {
  if (form.hidden) return;
  files = given;
  byId("scene-files").textContent = `${files.map(({ name }) => name).join(", ")} (${size(totalSize())})`;
  form.requestSubmit();
});
onModel(() => {
  form.hidden = !model?.tasks.includes("plugin");
  byId("backbone").hidden = !form.hidden;
});
