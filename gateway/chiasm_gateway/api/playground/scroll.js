// Keeps the latest answer in view as it grows, unless the reader has scrolled away from it.

import { byId } from "./dom.js";

const scroller = document.querySelector("main");
const MARGIN = 16;
let followed = null; // the element with the latest question, and its answer or error
let following = false;
let lastScroll = 0;

const maxScroll = () => scroller.scrollHeight - scroller.clientHeight;

// The scroll position that shows the latest turn from its top, or else the last lines of its answer.
function targetScroll() {
  const origin = scroller.getBoundingClientRect().top - scroller.scrollTop;
  const top = followed.closest("article").getBoundingClientRect().top - origin;
  const end = followed.getBoundingClientRect().bottom - origin;
  return Math.max(0, Math.min(Math.max(top, end - 0.9 * scroller.clientHeight), maxScroll()));
}

function keepUp() {
  if (!following || !followed.isConnected) return;
  scroller.scrollTop = targetScroll();
  lastScroll = scroller.scrollTop;
}

const resizes = new ResizeObserver(keepUp);

export function follow(dialogue) {
  followed = dialogue;
  following = true;
  resizes.disconnect();
  [scroller, byId("turns"), dialogue].forEach((part) => resizes.observe(part));
}

scroller.onscroll = () => {
  const byReader = Math.abs(scroller.scrollTop - Math.min(lastScroll, maxScroll())) > 1; // not because the page shrank
  if (followed?.isConnected && byReader) following = Math.abs(scroller.scrollTop - targetScroll()) < MARGIN;
  lastScroll = scroller.scrollTop;
};
