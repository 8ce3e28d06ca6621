/** Saves the whole picture, with a caption and its legend, as an SVG file that needs no style sheet. */

import type { Measure } from "../ui/measure";
import type { Size } from "../ui/useSize";
import { MARGIN } from "./camera";

const SVG = "http://www.w3.org/2000/svg";
const PAINT = ["fill", "fill-opacity", "stroke", "stroke-opacity", "stroke-width", "opacity"];
const LINE = [...PAINT, "stroke-dasharray", "stroke-linecap", "stroke-linejoin"];
const TEXT = [...PAINT, "font-family", "font-size", "font-weight"];
/** The buttons that only a live page has, and the rings that are not lit. */
const INTERACTIVE = '.sw-graph-focus, .sw-graph-header, .sw-graph-halo[stroke="none"]';
const CAPTION_LINE = 18;

function withStyles(original: Element): Element {
  const copy = original.cloneNode(true) as Element;
  const copies = copy.querySelectorAll("*");
  original.querySelectorAll("*").forEach((element, i) => {
    const style = getComputedStyle(element);
    const names = { g: ["opacity"], title: [], text: TEXT, tspan: TEXT }[element.tagName] ?? LINE;
    copies[i]?.removeAttribute("style");
    for (const name of names) copies[i]?.setAttribute(name, style.getPropertyValue(name));
  });
  for (const element of copy.querySelectorAll(INTERACTIVE)) element.remove();
  return copy;
}

export function downloadPicture(
  view: Element,
  picture: Size,
  name: string,
  caption: readonly string[],
  measure: Measure,
): void {
  const [drawing, legend] = [".sw-graph-drawing", ".sw-graph-legend"].map((part) =>
    view.querySelector(part),
  );
  if (!drawing || !legend) return;
  const create = (tag: string, attributes: Record<string, string | number>) => {
    const element = document.createElementNS(SVG, tag);
    for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, `${value}`);
    return element;
  };
  const [keyWidth, keyHeight] = ["width", "height"].map((side) =>
    Number(legend.getAttribute(side)),
  ) as [number, number];
  const lines = caption.map((line) => measure(line, "title"));
  const top = MARGIN + CAPTION_LINE * caption.length + 6;
  const width = Math.ceil(Math.max(picture.width, keyWidth, ...lines)) + 2 * MARGIN;
  const height = Math.ceil(top + picture.height + keyHeight) + 2 * MARGIN;
  const file = create("svg", { width, height, viewBox: `${-MARGIN} ${-top} ${width} ${height}` });
  const key = create("g", { transform: `translate(0 ${picture.height + MARGIN})` });
  key.append(withStyles(legend));
  const { backgroundColor, color, fontFamily } = getComputedStyle(view);
  const font = { fill: color, "font-family": fontFamily, "font-size": 12 };
  const heading = caption.map((textContent, i) => {
    const place = { y: MARGIN - top + 10 + i * CAPTION_LINE, "font-weight": i ? 400 : 600 };
    return Object.assign(create("text", { ...font, ...place }), { textContent });
  });
  const paper = create("rect", { x: -MARGIN, y: -top, width, height, fill: backgroundColor });
  file.append(paper, ...heading, withStyles(drawing), key);

  const blob = new Blob([new XMLSerializer().serializeToString(file)], { type: "image/svg+xml" });
  const link = Object.assign(document.createElement("a"), { download: `${name}.svg` });
  link.href = URL.createObjectURL(blob);
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}
