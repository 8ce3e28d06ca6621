/** Pan and zoom: the picture's point p is at `p * zoom + (x, y)` in the pane. */
import { computed, type ReadonlySignal, signal } from "@preact/signals";
import type { Size } from "../ui/useSize";
import type { Rect } from "./place-box";
import type { Point } from "./wire-path";

export const MARGIN = 14;
const [LEAST_ZOOM, MOST_ZOOM] = [0.05, 3];
/** How much of the picture can't be dragged out of the pane. */
const KEPT = 60;
/** The stretch that is drawn reaches this many pixels beyond the pane, and moves in such steps. */
const SPARE = 300;

/** A stretch of the picture, from top to bottom. */
export type Band = readonly [top: number, bottom: number];

const clamp = (value: number, low: number, high: number) => Math.min(Math.max(value, low), high);

export class Camera {
  readonly view = signal({ x: 0, y: 0, zoom: 1, glide: false });
  /** Until the user moves or opens something, every new picture is fitted afresh. */
  touched = false;
  /** The key of the box that the picture is of, and the zoom at which its rows fill the pane. */
  subject: string | undefined;
  base = 1;
  /** What was last brought into view, and whether the user has panned or zoomed since. */
  followed = "";
  steered = false;
  pane: Size = { width: 0, height: 0 };
  picture: Size = { width: 0, height: 0 };

  /** The band in and near a pane of this height. It changes far less often than the view. */
  near(height: number): ReadonlySignal<Band> {
    const edge = (pixel: number, round: (value: number) => number) =>
      computed(() => {
        const { y, zoom } = this.view.value;
        return round((pixel - y) / zoom / SPARE) * SPARE;
      });
    const [top, bottom] = [edge(-SPARE, Math.floor), edge(height + SPARE, Math.ceil)];
    return computed(() => [top.value, bottom.value]);
  }

  /** Centres the picture at this zoom, or shows its start if it is too big. */
  centre(zoom: number, glide = false): void {
    const offset = (side: keyof Size) =>
      Math.round(Math.max((this.pane[side] - this.picture[side] * zoom) / 2, MARGIN));
    this.view.value = { x: offset("width"), y: offset("height"), zoom, glide };
  }

  fit(): void {
    this.steered = true;
    this.centre(
      clamp(zoomToFit(this.picture, this.pane), LEAST_ZOOM, Math.max(this.base, 1)),
      true,
    );
  }

  /** Moves the picture. False if it could not move at all. */
  pan(dx: number, dy: number): boolean {
    const { x, y, zoom } = this.view.peek();
    const move = (at: number, by: number, side: keyof Size) => {
      const [low, high] = [KEPT - this.picture[side] * zoom, this.pane[side] - KEPT];
      return clamp(at + by, Math.min(low, at), Math.max(high, at));
    };
    return this.moveTo(move(x, dx, "width"), move(y, dy, "height"));
  }

  /** Like `pan`, but only as far as there is more to see, so that the page scrolls after it. */
  scroll(dx: number, dy: number): boolean {
    const { x, y, zoom } = this.view.peek();
    const move = (at: number, by: number, side: keyof Size) => {
      const low = this.pane[side] - MARGIN - this.picture[side] * zoom;
      return clamp(at + by, Math.min(low, at), Math.max(MARGIN, at));
    };
    return this.moveTo(move(x, dx, "width"), move(y, dy, "height"));
  }

  zoomBy(factor: number, about?: Point): void {
    const { x, y, zoom } = this.view.peek();
    const fixed = about ?? { x: this.pane.width / 2, y: this.pane.height / 2 };
    const ratio = clamp(zoom * factor, LEAST_ZOOM, MOST_ZOOM) / zoom;
    this.touched = this.steered = true;
    this.view.value = {
      x: fixed.x - (fixed.x - x) * ratio,
      y: fixed.y - (fixed.y - y) * ratio,
      zoom: zoom * ratio,
      glide: !about,
    };
  }

  /** Keeps a point that a new layout has moved where it was on screen. */
  hold(before: Point, after: Point): void {
    const { x, y, zoom } = this.view.peek();
    const [dx, dy] = [(before.x - after.x) * zoom, (before.y - after.y) * zoom];
    this.view.value = { x: x + dx, y: y + dy, zoom, glide: false };
  }

  /** Glides as little as will show `rect`, and as much of the rest as the pane can hold. */
  show(rect: Rect): void {
    this.steered = false;
    const { x, y, zoom } = this.view.peek();
    const move = (at: number, start: number, side: keyof Size) => {
      const room = this.pane[side] - MARGIN;
      const end = room - this.picture[side] * zoom;
      const shown = Math.max(
        Math.min(at, room - (start + rect[side]) * zoom),
        MARGIN - start * zoom,
      );
      return clamp(shown, Math.min(end, MARGIN), Math.max(end, MARGIN));
    };
    this.view.value = {
      x: move(x, rect.x, "width"),
      y: move(y, rect.y, "height"),
      zoom,
      glide: true,
    };
  }

  private moveTo(x: number, y: number): boolean {
    const view = this.view.peek();
    if (x === view.x && y === view.y) return false;
    this.touched = this.steered = true;
    this.view.value = { ...view, x, y, glide: false };
    return true;
  }
}

export function zoomToFit(picture: Size, pane: Size): number {
  const ratio = (side: keyof Size) => (pane[side] - 2 * MARGIN) / picture[side];
  return Math.min(ratio("width"), ratio("height"));
}
