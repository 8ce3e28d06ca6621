/** The width of text, for layouts that are worked out before they are drawn. */

/** These must match the style sheets. */
const FONTS = { title: "600 12px", plain: "12px", small: "10.5px", chip: "10px" };

export type Measure = (text: string, style: keyof typeof FONTS) => number;

/** Measures with the font family that an element's text is drawn in. It must be in the page. */
export function measurer(element: Element): Measure {
  const context = document.createElement("canvas").getContext("2d");
  const family = getComputedStyle(element).fontFamily;
  const widths = new Map<string, number>();
  return (text, style) => {
    // No digit is wider than 0, and a thousand numbered layers then need one measurement.
    const like = text.replace(/\d/g, "0");
    let width = widths.get(style + like);
    if (width === undefined && context) {
      context.font = `${FONTS[style]} ${family}`;
      width = context.measureText(like).width;
      widths.set(style + like, width);
    }
    return width ?? text.length * 7;
  };
}
