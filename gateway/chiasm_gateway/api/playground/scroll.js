// Keeps the latest answer in view as it grows, unless the reader has scrolled away from it.

import { byId } from "./dom.js";

const scroller = document.querySelector("main");
const MARGIN = 16;
let followed = null; // the element with the latest question, and its answer or error
let following = false;
let placed = 0;

const furthest = () => scroller.scrollHeight - scroller.clientHeight;

// The scroll position that shows the latest turn from its top, or else the last lines of its answer.
function place() {
  const origin = scroller.getBoundingClientRect().top - scroller.scrollTop;
  const top = followed.closest("article").getBoundingClientRect().top - origin;
  const end = followed.getBoundingClientRect().bottom - origin;
  return Math.max(0, Math.min(Math.max(top, end - 0.9 * scroller.clientHeight), furthest()));
}

function keepUp() {
  if (!following || !followed.isConnected) return;
  scroller.scrollTop = place();
  placed = scroller.scrollTop;
}

const resizes = new ResizeObserver(keepUp);

export function follow(words) {
  followed = words;
  following = true;
  resizes.disconnect();
  [scroller, byId("turns"), words].forEach((part) => resizes.observe(part));
}

scroller.onscroll = () => {
  const byReader = Math.abs(scroller.scrollTop - Math.min(placed, furthest())) > 1; // and not by a page that shrank
  if (followed?.isConnected && byReader) following = Math.abs(scroller.scrollTop - place()) < MARGIN;
  placed = scroller.scrollTop;
};
