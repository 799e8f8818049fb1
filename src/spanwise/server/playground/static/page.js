// What every view needs of the page. Text only ever becomes text nodes.

export const byId = (id) => document.getElementById(id);

export function element(tag, className = "", ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

export function percent(share) {
  if (share > 0 && share < 0.0001) return "<0.01%";
  return `${(share * 100).toFixed(share > 0 && share < 0.01 ? 2 : 1)}%`;
}

export function showError(error) {
  byId("error").hidden = !error;
  byId("error").firstChild.textContent = error?.message ?? "";
}

/** Runs one piece of work at a time for a form, which shows Stop meanwhile. Escape stops it too. */
export function stoppable(form) {
  const { stop, text } = form.elements;
  let controller = null;

  function show(busy) {
    if (form.contains(document.activeElement)) text.focus();
    stop.hidden = !busy;
    for (const button of form.querySelectorAll("button:not([type])")) button.hidden = busy;
  }

  stop.onclick = () => controller?.abort();
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.defaultPrevented && form.offsetParent) stop.click();
  });
  return async (work) => {
    if (controller) return;
    controller = new AbortController();
    showError(null);
    show(true);
    try {
      await work(controller.signal);
    } catch (error) {
      if (!controller.signal.aborted) showError(error);
    } finally {
      controller = null;
      show(false);
    }
  };
}
