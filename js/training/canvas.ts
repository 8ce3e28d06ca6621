/** Drawing on canvases: when to do it, and the few shapes that all of them share. */
import { useLayoutEffect } from "preact/hooks";
import type { Tick } from "./axis";
import type { Ink } from "./colors";

export interface Box {
  left: number;
  top: number;
  width: number;
  height: number;
}

/** A style from lengths in pixels. */
export function px(lengths: object): Record<string, string> {
  return Object.fromEntries(Object.entries(lengths).map(([name, size]) => [name, `${size}px`]));
}

/** Draws in the next frame. A later change cancels it, so a hidden tab builds up no queue. */
export function useFrame(draw: () => void, inputs: readonly unknown[]): void {
  useLayoutEffect(() => {
    const frame = requestAnimationFrame(draw);
    return () => cancelAnimationFrame(frame);
  }, inputs);
}

/** A cleared context whose units are CSS pixels. */
export function begin(canvas: HTMLCanvasElement, width: number, height: number) {
  const [wide, high] = [width, height].map((size) => Math.round(size * devicePixelRatio));
  if (canvas.width !== wide || canvas.height !== high) {
    Object.assign(canvas, { width: wide, height: high });
  }
  const context = canvas.getContext("2d") as CanvasRenderingContext2D;
  context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
  context.clearRect(0, 0, width, height);
  return context;
}

/** Labels under a box, at shares of its width. */
export function labelBelow(context: CanvasRenderingContext2D, box: Box, ticks: Tick[], ink: Ink) {
  Object.assign(context, { font: ink.font(10), fillStyle: ink.muted });
  Object.assign(context, { textAlign: "center", textBaseline: "top" });
  for (const { at, label } of ticks) {
    const half = context.measureText(label).width / 2;
    const x = Math.min(box.left + at * box.width, box.left + box.width + 6 - half);
    context.fillText(label, x, box.top + box.height + 5);
  }
}

/** The text, cut from the front if need be, since the end of a path says the most. */
export function fitted(context: CanvasRenderingContext2D, text: string, width: number): string {
  const full = context.measureText(text).width;
  if (full <= width) return text;
  const end = text.slice(-Math.max(Math.floor((text.length * width) / full) - 2, 1));
  return `…${end.replace(/^[^.]{0,2}\.(?=\D)/, "")}`; // no stump of the name before
}
