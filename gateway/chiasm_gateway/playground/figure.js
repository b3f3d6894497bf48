// An image with its tiles drawn over it.

import { element, styled } from "./dom.js";

const stateOf = (tile) => (tile.encoded ? "encoded" : "reused");
const isWhole = ({ region: [left, top, right, bottom] }) => right - left === 1 && bottom - top === 1;

function cell(tile) {
  const [left, top, right, bottom] = tile.region;
  const made = styled("div", `tile ${stateOf(tile)}`);
  made.style.inset = [top, 1 - right, 1 - bottom, left].map((share) => `${100 * share}%`).join(" ");
  made.hidden = left === right || top === bottom; // it holds only padding
  return made;
}

const key = (state, words) => styled("span", "key", styled("i", `swatch ${state}`), words);

// `page` is an entry of the reply's tile_map, once there is one.
export function figure(file, page) {
  const name = page && (file.pdf || page.page > 1) ? `${file.name}, page ${page.page}` : file.name;
  const blank = styled("span", "blank", "No preview");
  const image = element("img", { src: file.url, alt: name, onerror: () => image.replaceWith(blank) });
  const frame = styled("div", "frame", file.pdf || page?.page > 1 ? blank : image);
  const caption = element("figcaption", {}, styled("span", "name", name));
  const made = element("figure", {}, frame, caption);
  const shape = (width, height) => made.style.setProperty("--aspect", width / height);
  if (!page) {
    image.onload = () => shape(image.naturalWidth, image.naturalHeight);
    return made;
  }
  shape(page.width, page.height);
  // The overview would cover the tiles that it sums up, so only the caption tells of it.
  const overview = page.tiles.length > 1 ? page.tiles.find(isWhole) : null;
  const grid = page.tiles.filter((tile) => tile !== overview);
  frame.append(...grid.map(cell));
  for (const state of ["encoded", "reused"]) {
    caption.append(key(state, `${grid.filter((tile) => stateOf(tile) === state).length} ${state}`));
  }
  if (overview) caption.append(key(stateOf(overview), `overview ${stateOf(overview)}`));
  return made;
}
