// Keeps the latest answer in view as it grows, unless the reader has scrolled away from it.

import { byId } from "./dom.js";

const scroller = document.querySelector("main");
const MARGIN = 16;
let followed = null; // the element with the latest question, and its answer or error
let following = false;
let placed = 0;

const furthest = () => scroller.scrollHeight - scroller.clientHeight;

// The end of the conversation, unless pictures or figures there would push the answer's last lines out.
function place() {
  const { bottom, height } = followed.getBoundingClientRect();
  const end = scroller.scrollTop + bottom - scroller.getBoundingClientRect().top;
  const kept = Math.min(height + MARGIN, 0.85 * scroller.clientHeight);
  return Math.max(0, Math.min(end - kept, furthest()));
}

function keepUp() {
  if (!following) return;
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
  if (followed && byReader) following = Math.abs(scroller.scrollTop - place()) < MARGIN;
  placed = scroller.scrollTop;
};
