// The status line before the first token: what the request is waiting for, and for how many seconds.

import { element, styled } from "./dom.js";

const SLOW_SECONDS = 8;

export class Status {
  #text = element("span", {});
  #clock = element("span", { ariaHidden: "true" }); // or a screen reader would say every second
  #advice = "";
  #timer;

  constructor() {
    const since = performance.now();
    this.element = styled("p", "status", this.#text, this.#clock);
    this.#timer = setInterval(() => {
      const seconds = Math.round((performance.now() - since) / 1000);
      this.#clock.textContent = ` ${seconds} s${seconds >= SLOW_SECONDS ? this.#advice : ""}`;
    }, 1000);
  }

  uploading(file) {
    this.#text.textContent = `Uploading ${file.name}…`;
  }

  waiting(files, detail) {
    const pictures = "Cutting the pictures into tiles, and encoding those that are new…";
    this.#text.textContent = files.length ? pictures : "Waiting for the model to read the question…";
    if (files.some((file) => file.kind === "video")) this.#advice = ". Fewer Video frames, in Settings, are faster.";
    else if (files.length && detail !== "low") this.#advice = ". Low Detail, in Settings, is faster.";
  }

  end() {
    clearInterval(this.#timer);
    this.element.remove();
  }
}
