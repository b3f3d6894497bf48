// An image with its tiles drawn over it, or a video as its frames.

import { element, styled } from "./dom.js";

const PENDING = {}; // in place of a preview that the server is still rendering

const stateOf = (tile) => (tile.encoded ? "encoded" : "reused");
const isWhole = ({ region: [left, top, right, bottom] }) => right - left === 1 && bottom - top === 1;
const key = (state, text) => styled("span", "key", styled("i", `swatch ${state}`), text);

function cell(tile) {
  const [left, top, right, bottom] = tile.region;
  const made = styled("div", `tile ${stateOf(tile)}`);
  made.style.inset = [top, 1 - right, 1 - bottom, left].map((share) => `${100 * share}%`).join(" ");
  made.hidden = left === right || top === bottom; // it holds only padding
  return made;
}

function counts(tiles) {
  return ["encoded", "reused"].flatMap((state) => {
    const count = tiles.filter((tile) => stateOf(tile) === state).length;
    return count ? [key(state, `${count} ${state}`)] : [];
  });
}

function frame(preview, alt, tiles) {
  const blank = styled("span", "blank", preview === PENDING ? "Rendering the preview…" : "No preview");
  const picture = preview && preview !== PENDING ? element("img", { src: preview.url, alt }) : blank;
  return styled("div", "frame", picture, ...tiles.map(cell));
}

function figure(name, size, content, keys) {
  const made = element("figure", {}, content, element("figcaption", {}, styled("span", "name", name), ...keys));
  if (size?.width) made.style.setProperty("--aspect", size.width / size.height);
  return made;
}

function page(name, preview, entry) {
  const tiles = entry?.tiles ?? [];
  // The overview tile spans the whole image and would cover the others, so only the caption shows it.
  const overview = tiles.length > 1 ? tiles.find(isWhole) : null;
  const grid = tiles.filter((tile) => tile !== overview);
  const keys = [...counts(grid), ...(overview ? [key(stateOf(overview), `overview ${stateOf(overview)}`)] : [])];
  return figure(name, entry ?? preview, frame(preview, name, grid), keys);
}

function clock(seconds) {
  const tenths = Math.round(10 * seconds);
  return `${Math.floor(tenths / 600)}:${((tenths % 600) / 10).toFixed(1).padStart(4, "0")}`;
}

// Returns one overlay for each frame. Frames may share a tile, and a frame counts as encoded if any of its tiles is.
function frameTiles({ frames, tiles }) {
  return frames.map(({ tile: first }) => {
    const end = frames.find(({ tile }) => tile > first)?.tile;
    return { region: [0, 0, 1, 1], encoded: tiles.slice(first, end).some((tile) => tile.encoded) };
  });
}

function video(name, previews, entry) {
  const tiles = entry ? frameTiles(entry) : [];
  const frames = (entry?.frames ?? previews).map(({ time }, i) => {
    const made = frame(previews[i], `${name} at ${clock(time)}`, tiles.slice(i, i + 1));
    made.append(element("time", {}, clock(time)));
    return element("li", {}, made);
  });
  const made = figure(name, entry ?? previews[0], element("ol", { ariaLabel: "Frames" }, ...frames), counts(tiles));
  made.className = "video";
  return made;
}

// `entries` are the file's entries in the reply's tile_map. `previews` is undefined until they have arrived.
export function figuresOf(file, previews, entries) {
  previews ??= Array(entries[0]?.frames?.length ?? (entries.length || 1)).fill(PENDING);
  if (entries[0]?.frames || previews[0]?.time !== undefined) return [video(file.name, previews, entries[0])];
  const count = Math.max(1, previews.length, entries.length);
  const nameOf = (i) => (count > 1 ? `${file.name}, page ${i + 1}` : file.name);
  return Array.from({ length: count }, (_, i) => page(nameOf(i), previews[i], entries[i]));
}
