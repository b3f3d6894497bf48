// The bar that shows how long each stage of a request took.

import { element, styled } from "./dom.js";

const STAGES = {
  network: "Sending the request, and whatever the server does not time",
  prepare: "Reading the files, tokenizing, and cutting tiles",
  encode: "The vision encoder",
  prefill: "Waiting for a decoder, and its pass over the prompt",
  decode: "From the first token to the last",
};

const formatted = (ms) => (ms < 999.5 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`);

// Server-Timing ends at the first token, so the rest comes from the browser's clock.
function durations(serverTiming, waited, streamed) {
  const stages = [...serverTiming.matchAll(/(\w+);dur=([\d.]+)/g)].map(([, name, ms]) => [name, Number(ms)]);
  const { read = 0, tokenize = 0, cut = 0, encode = 0, prefill = 0 } = Object.fromEntries(stages);
  const prepare = read + tokenize + cut;
  return { network: Math.max(0, waited - prepare - encode - prefill), prepare, encode, prefill, decode: streamed };
}

export function timingBar(serverTiming, waited, streamed) {
  const bar = element("div", { className: "bar", ariaHidden: "true" });
  const legend = element("ul", { className: "legend", ariaLabel: "Where the time went" });
  for (const [name, ms] of Object.entries(durations(serverTiming, waited, streamed))) {
    if (!ms) continue;
    const part = element("i", { className: name, title: `${name} ${formatted(ms)}` });
    part.style.flexGrow = ms;
    bar.append(part);
    const swatch = styled("i", `swatch ${name}`);
    legend.append(element("li", { className: "key", title: STAGES[name] }, swatch, `${name} ${formatted(ms)}`));
  }
  return styled("div", "timing", bar, legend);
}
