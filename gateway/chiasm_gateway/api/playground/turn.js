// One question and its answer, on the page.

import { counted, element, styled } from "./dom.js";
import { figuresOf } from "./figure.js";
import { explained } from "./refusals.js";
import { Status } from "./status.js";

export class Turn {
  #previews = new Map();
  #tileMap = [];

  // `files` maps each content part's path to its file. It includes those of earlier questions, which are sent again.
  constructor(draft, files, settings) {
    this.own = draft.files;
    this.files = files;
    this.figures = styled("div", "figures");
    this.answer = styled("p", "answer");
    this.status = new Status();
    this.dialogue = styled("div", "dialogue", styled("p", "question", draft.text), this.answer, this.status.element);
    this.answer.dir = this.dialogue.firstChild.dir = "auto";
    this.usage = styled("span", "usage");
    this.foot = styled("div", "foot", this.usage);
    this.element = element("article", { ariaBusy: "true" }, this.figures, styled("div", "talk", this.dialogue, this.foot));
    for (const file of files.values()) {
      file.previews(settings).then((previews) => {
        this.#previews.set(file, previews);
        this.#draw();
      });
    }
    this.#draw();
  }

  #draw() {
    const entriesOf = (part) => this.#tileMap.filter(({ param }) => param === part);
    const figures = ([part, file]) => figuresOf(file, this.#previews.get(file), entriesOf(part));
    const gallery = (files) => (files.length ? [styled("div", "gallery", ...files.flatMap(figures))] : []);
    const own = [...this.files].filter(([, file]) => this.own.includes(file));
    const earlier = [...this.files].filter(([part, file]) => !this.own.includes(file) && entriesOf(part).length);
    const heading = earlier.length ? [styled("p", "earlier", "Sent again from earlier in this chat")] : [];
    this.figures.replaceChildren(...gallery(own), ...heading, ...gallery(earlier));
  }

  drawTiles(tileMap) {
    this.#tileMap = tileMap;
    this.#draw();
  }

  appendReasoning(text) {
    if (!this.thought) {
      this.thought = element("p", { dir: "auto" });
      this.answer.before(styled("details", "thought", element("summary", {}, "Thinking"), this.thought));
    }
    this.thought.append(text);
  }

  appendAnswer(text) {
    this.answer.append(this.answer.firstChild ? text : text.trimStart());
  }

  showUsage({ prompt_tokens, prompt_tokens_details, completion_tokens, completion_tokens_details, image_tiles: tiles }) {
    const thinking = completion_tokens_details?.reasoning_tokens;
    const facts = [
      `${counted(prompt_tokens, "token")} in, ${prompt_tokens_details.cached_tokens.toLocaleString("en")} cached`,
      `${completion_tokens.toLocaleString("en")} out${thinking ? `, ${thinking.toLocaleString("en")} thinking` : ""}`,
      ...(tiles.total ? [`${tiles.encoded} of ${counted(tiles.total, "tile")} encoded`] : []),
    ];
    this.usage.textContent = facts.join(" · ");
  }

  showTiming(bar) {
    this.foot.before(bar);
  }

  // A button replaces an earlier one with the same label.
  addButtons(...buttons) {
    const isKept = (child) => buttons.every((button) => button.textContent !== child.textContent);
    this.foot.replaceChildren(...[...this.foot.children].filter(isKept), ...buttons);
  }

  note(text) {
    if (this.dialogue.lastChild.textContent !== text) this.dialogue.append(styled("p", "note", text));
  }

  fail(error) {
    this.dialogue.append(element("p", { className: "error", role: "alert" }, explained(error, this.files)));
  }

  end() {
    this.status.end();
    this.element.ariaBusy = "false";
  }
}
