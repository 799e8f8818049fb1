// CogAgent as a GUI agent: a task and a screenshot go in, and the next step is drawn on the screenshot.

import { events } from "../api.js";
import { boxesIn, withBoxes } from "../boxes.js";
import { onFiles, readImage } from "../files.js";
import { model } from "../models.js";
import { byId, card, counted, element } from "../page.js";
import { sampling, systemMessages } from "../settings.js";
import { onSubmit, required } from "../work.js";

const form = byId("screen-form");
const { task, platform, format, clear } = form.elements;
let screenshot = null;
let steps = []; // those taken on earlier screenshots
let proposed = null;

/** The same prompt as `spanwise.cogagent.write_prompt`. */
function prompt() {
  const history = steps.map(({ operation, action }, at) => `\n${at}. ${operation}\t${action}`).join("");
  const ending = `(Platform: ${platform.value})\n(Answer in ${format.value} format.)`;
  return `Task: ${required(task)}\nHistory steps: ${history}\n${ending}`;
}

function stepOf(reply) {
  const operation = reply.match(/Grounded Operation:(.*?)(?:<<..操作>>\s*)?$/s)?.[1].trim();
  return operation
    ? { operation, action: reply.match(/^\s*Action:(.*?)Grounded Operation:/ms)?.[1].trim() ?? "" }
    : null;
}

function setSteps(taken) {
  [steps, proposed] = [taken, null];
  clear.hidden = !steps.length;
  clear.textContent = `Forget ${counted(steps.length, "earlier step")}`;
}

async function ask(results, signal) {
  if (!screenshot) throw new Error("There is no screenshot. Drop, paste or choose one first.");
  const [image, reply] = [screenshot, element("div", "text reply")];
  const figure = withBoxes(image, []);
  results.append(card(`Step ${steps.length + 1}`, image.name, reply, figure));
  const content = [
    { type: "image_url", image_url: { url: image.url } },
    { type: "text", text: prompt() },
  ];
  const body = { ...sampling(model).fields, messages: [...systemMessages(), { role: "user", content }] };
  for await (const {
    choices: [choice],
  } of events("v1/chat/completions", body, signal))
    reply.append(choice?.delta.content ?? "");
  figure.replaceWith(withBoxes(image, boxesIn(reply.textContent)));
  proposed = stepOf(reply.textContent);
}

onSubmit(form, ask, {
  subject: "The task with its earlier steps",
  tooLong: "Forget the earlier steps, or shorten the task.",
});
onFiles(form, async (files) => {
  if (files.length > 1) throw new Error("A step takes one screenshot. Choose one.");
  screenshot = await readImage(files[0]);
  setSteps(proposed ? [...steps, proposed] : steps);
  byId("screenshot-name").textContent = screenshot.name;
  form.requestSubmit();
});
task.oninput = clear.onclick = () => setSteps([]);
