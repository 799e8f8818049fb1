import "./chat.js";
import "./complete.js";
import { watch } from "./live.js";
import { byId, showError } from "./page.js";
import { settings, showSettings } from "./settings.js";
import { select } from "./tokens.js";

const tabs = [...document.querySelectorAll("[role=tab]")];
for (const [at, tab] of tabs.entries()) {
  tab.onclick = () => {
    for (const other of tabs) {
      other.ariaSelected = other === tab;
      other.tabIndex = other === tab ? 0 : -1;
      byId(other.getAttribute("aria-controls")).hidden = other !== tab;
    }
    select(null);
    showSettings(false);
  };
  tab.onkeydown = ({ key }) => {
    if (key !== "ArrowLeft" && key !== "ArrowRight") return;
    tabs[1 - at].click();
    tabs[1 - at].focus();
  };
}

byId("toggle-settings").onclick = ({ target }) => showSettings(target.ariaExpanded !== "true");
byId("error").lastChild.onclick = () => showError(null);
byId("settings").onsubmit = (event) => event.preventDefault();

// The key lasts as long as the tab does.
settings.key.value = sessionStorage.getItem("spanwise-key") ?? "";
settings.key.parentElement.hidden = !settings.key.value;
settings.key.oninput = () => sessionStorage.setItem("spanwise-key", settings.key.value);

watch();
