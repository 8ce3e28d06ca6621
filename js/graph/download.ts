/** Saves the whole picture, with its legend, as an SVG file that needs no style sheet. */
import type { Size } from "../ui/useSize";
import { MARGIN } from "./camera";
import { LEGEND_HEIGHT } from "./Legend";

const SVG = "http://www.w3.org/2000/svg";
const PAINT = ["fill", "fill-opacity", "stroke", "stroke-opacity", "stroke-width", "opacity"];
const LINE = [...PAINT, "stroke-dasharray", "stroke-linecap", "stroke-linejoin"];
const TEXT = [...PAINT, "font-family", "font-size", "font-weight"];
/** The ring and the buttons that only a live page has. */
const INTERACTIVE = ".sw-graph-focus, .sw-graph-header, .sw-graph-halo";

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

export function downloadPicture(view: Element, picture: Size, name: string): void {
  const [drawing, legend] = [".sw-graph-drawing", ".sw-graph-legend"].map((part) =>
    view.querySelector(part),
  );
  if (!drawing || !legend) return;
  const create = (tag: string, attributes: Record<string, string | number>) => {
    const element = document.createElementNS(SVG, tag);
    for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, `${value}`);
    return element;
  };
  const width = Math.max(picture.width, Number(legend.getAttribute("width"))) + 2 * MARGIN;
  const height = picture.height + LEGEND_HEIGHT + 3 * MARGIN;
  const file = create("svg", {
    width,
    height,
    viewBox: `${-MARGIN} ${-MARGIN} ${width} ${height}`,
  });
  const key = create("g", { transform: `translate(0 ${picture.height + MARGIN})` });
  key.append(withStyles(legend));
  const fill = getComputedStyle(view).backgroundColor;
  file.append(
    create("rect", { x: -MARGIN, y: -MARGIN, width, height, fill }),
    withStyles(drawing),
    key,
  );

  const blob = new Blob([new XMLSerializer().serializeToString(file)], { type: "image/svg+xml" });
  const link = Object.assign(document.createElement("a"), { download: `${name}.svg` });
  link.href = URL.createObjectURL(blob);
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}
