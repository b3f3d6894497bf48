// Keeps the conversation's end in view as it grows, unless the reader has scrolled up from it.

import { byId } from "./dom.js";

const scroller = document.querySelector("main");
let following = true;
let top = 0;

export function followEnd() {
  following = true;
  scroller.scrollTop = scroller.scrollHeight;
}

scroller.onscroll = () => {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
  following = atEnd || (following && scroller.scrollTop >= top);
  top = scroller.scrollTop;
};
const resizes = new ResizeObserver(() => following && followEnd());
resizes.observe(scroller);
resizes.observe(byId("turns"));
