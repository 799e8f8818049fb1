// One reply in the chat.

import { json, UnreachableError } from "../api.js";
import { boxesIn, withBoxes } from "../boxes.js";
import { showMarkdown } from "../markdown.js";
import { button, copyButton, element, showError } from "../page.js";
import { legend, Passage, promptTokens } from "../tokens.js";

export class Reply {
  #view;

  /**
   * `turn` is the chat's record of it, which fills as it streams.
   * `messages` are those that it answers, and `image` is the last image among them.
   */
  constructor(turn, messages, image) {
    Object.assign(this, { turn, messages, image });
    this.thoughts = element("div", "text");
    this.reasoning = element("details", "", element("summary", "", "Reasoning"), this.thoughts);
    this.answer = element("div", "markdown answer");
    this.node = element("article", "assistant", this.reasoning, this.answer);
    Object.assign(this.node, { ariaLabel: "Assistant", ariaBusy: true });
    this.update();
  }

  update() {
    const { reasoning, content } = this.turn;
    this.reasoning.hidden = !reasoning;
    this.thoughts.append(reasoning.slice(this.thoughts.textContent.length));
    showMarkdown(this.answer, content);
  }

  end() {
    const { content, tokens, facts } = this.turn;
    this.update();
    const boxes = boxesIn(content);
    if (this.image && boxes.length) this.node.append(withBoxes(this.image, boxes));
    const toggle = button("quiet toggle", "Probabilities", () => this.#toggleTokens(toggle));
    Object.assign(toggle, { ariaExpanded: false, hidden: !tokens.length });
    this.node.append(
      element(
        "footer",
        "",
        copyButton("Copy reply", () => content),
        toggle,
        element("span", "", facts),
      ),
    );
    this.node.ariaBusy = false;
  }

  /** The output comes first, since a conversation's prompt may be many screens long. */
  #toggleTokens(toggle) {
    const shown = toggle.ariaExpanded !== "true";
    toggle.ariaExpanded = shown;
    if (!this.#view) {
      const [output, prompt] = [new Passage("Output"), new Passage("Prompt")];
      output.add(this.turn.tokens);
      this.#view = { output, prompt, node: element("div", "card", output.node, legend(), prompt.node) };
      this.node.append(this.#view.node);
    }
    this.#view.node.hidden = !shown;
    if (!shown) return;
    this.#view.output.node.scrollIntoView({ block: "nearest" });
    this.#scorePrompt();
  }

  /** The prompt is scored only now, so that chatting does not wait for it. */
  async #scorePrompt() {
    const [view, { model, alternatives }] = [this.#view, this.turn];
    if (view.isAsked) return;
    view.isAsked = true;
    view.prompt.note("loading…");
    try {
      const body = {
        model,
        messages: this.messages,
        max_tokens: 0,
        prompt_logprobs: alternatives,
        return_token_ids: true,
      };
      view.prompt.add(await promptTokens(model, await json("v1/chat/completions", body)));
    } catch (error) {
      view.isAsked = false;
      view.prompt.note("could not be loaded");
      showError(error);
      if (error instanceof UnreachableError) addEventListener("reachable", () => this.#scorePrompt(), { once: true });
    }
  }
}
