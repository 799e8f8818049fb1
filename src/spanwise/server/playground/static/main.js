// Offers the views that suit the chosen model.

import { select } from "./alternatives.js";
import { watch } from "./live.js";
import { model, onModel } from "./models.js";
import { byId, showError } from "./page.js";
import { keep, keepFields } from "./session.js";
import { defaultAlternatives, settings, showSettings } from "./settings.js";
import "./views/chat.js";
import "./views/complete.js";
import "./views/entities.js";
import "./views/labels.js";
import "./views/lens.js";
import "./views/rerank.js";
import "./views/scene.js";
import "./views/screen.js";
import "./views/similarity.js";
import "./views/steer.js";

/** The ids of a model's views, beginning with those of the task that it was made for. */
function viewsOf({ id, root, parent, tasks, inputs, chats, labels }) {
  if (inputs.includes("scene")) return ["scene"];
  const isAgent = inputs.includes("image") && /cogagent/i.test([id, root, parent].join());
  const embeds = tasks[0].endsWith("embed");
  const byTask = {
    generate: [isAgent && "screen", chats && "chat", "complete", "lens", "steer"],
    embed: [embeds && "similarity", embeds && "rerank"],
    classify: [labels.length === 1 && "rerank", "labels"],
    token_classify: [!tasks.includes("classify") && "entities"],
  };
  return [...new Set(tasks.flatMap((task) => byTask[task] ?? []).filter(Boolean))];
}

const tabs = [...document.querySelectorAll("[role=tab]")];
const panelOf = (tab) => byId(tab.getAttribute("aria-controls"));
const lastViews = new Map(keep("views", () => [...lastViews]));
let offered = [];

function show(shown) {
  for (const tab of tabs) {
    tab.ariaSelected = tab === shown;
    tab.tabIndex = tab === shown ? 0 : -1;
    panelOf(tab).hidden = tab !== shown;
  }
  select(null);
  if (!shown) return;
  lastViews.set(model.id, shown.id);
  shown.scrollIntoView({ block: "nearest", inline: "nearest" });
  panelOf(shown).dispatchEvent(new Event("show"));
}

for (const tab of tabs) {
  tab.onclick = () => {
    show(tab);
    showSettings(false);
  };
  tab.onkeydown = ({ key }) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (!step) return;
    const next = offered.at((offered.indexOf(tab) + step) % offered.length);
    next.click();
    next.focus();
  };
}

onModel(() => {
  offered = model ? viewsOf(model).map((view) => byId(`${view}-tab`)) : [];
  byId("tabs").replaceChildren(...offered, ...tabs.filter((tab) => !offered.includes(tab)));
  for (const tab of tabs) tab.hidden = !offered.includes(tab);
  const shown = offered.find(({ id }) => id === lastViews.get(model.id)) ?? offered[0];
  show(shown);
  if (!model) return;
  document.body.classList.toggle("generates", model.tasks.includes("generate"));
  settings.alternatives.placeholder = defaultAlternatives(model);
  if (document.activeElement === document.body) panelOf(shown).querySelector("[autofocus]")?.focus();
});

for (const form of document.forms) keepFields(form);
byId("toggle-settings").onclick = ({ target }) => showSettings(target.ariaExpanded !== "true");
byId("error").lastChild.onclick = () => showError(null);
byId("settings").onsubmit = (event) => event.preventDefault();

// The key lasts as long as the tab does.
settings.key.value = sessionStorage.getItem("spanwise-key") ?? "";
settings.key.parentElement.hidden = !settings.key.value;
settings.key.oninput = () => sessionStorage.setItem("spanwise-key", settings.key.value);

watch();
