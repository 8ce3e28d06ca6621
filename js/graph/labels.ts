/** The text on cards, frames and wires, and the room that it needs. */
import { groupBy } from "../state/groupBy";

import type { Trace } from "../state/trace";
import { formatBytes, formatInteger } from "../ui/format";
import type { Measure } from "../ui/measure";
import type { Flow } from "./flow";
import type { Sizes } from "./place-box";
import { LONGEST_WHY, savedBy, shapeLeaving } from "./readings";
import type { Scene, Strand, Wire } from "./scene";
import type { Item } from "./tree";

export const CARD_HEIGHT = 36;
export const PILL_HEIGHT = 22;
export const STRIP_HEIGHT = 9;
export const NOTE_HEIGHT = 13;
export const INSET = 9;
/** Room for the widest value, so that no change of value needs a new layout. */
const WIDEST_VALUE = "8.8e-18";
const LONGEST_TITLE = 30;
const MOST_NOTES = 3;

export const wireText = (flow: Flow, trace: Trace, { source, vertex }: Wire) =>
  shapeLeaving(flow, trace, source, vertex)?.join("×") ?? "";

export function titleOf(flow: Flow, item: Item): string {
  const stack = item.standsFor?.members.length ? ` ${countOf(item.standsFor)}` : "";
  const isRoot = looksOf(flow, item.standsFor ?? item) === "output";
  const title = isRoot ? "backward starts" : item.title + stack;
  const [head, tail] = [title.slice(0, LONGEST_TITLE / 2 - 1), title.slice(-LONGEST_TITLE / 2)];
  return title.length > LONGEST_TITLE ? `${head}…${tail}` : title;
}

/** A vertex's role, or a box's kind. */
export function looksOf(flow: Flow, item: Item) {
  if (item.kind !== "vertex") return item.kind;
  return flow.vertices[item.vertices[0] ?? -1]?.role ?? "op";
}

/** How far the sheets behind a repeat stick out. */
export const stackOf = ({ kind }: Item) => (kind === "repeat" ? 6 : 0);

export const countOf = ({ members }: Item) =>
  members.length ? `× ${formatInteger(members.length)}` : "";

/** The lines under a card: the tensors that a function saved, or a box's total. */
export function savedNotes(flow: Flow, trace: Trace, item: Item): string[] {
  const { entries, bytes } = savedBy(flow, trace, item.kind === "outside" ? [] : item.vertices);
  const held = entries.filter((entry) => entry[2]);
  if (item.kind !== "vertex" || held.length > MOST_NOTES) {
    return bytes ? [`saves ${formatBytes(bytes)}`] : [];
  }
  return held.map(([name, , size]) => `${name} ${formatBytes(size)}`);
}

/** What follows an open box's title. */
export function subtitleOf(flow: Flow, item: Item, notes: readonly string[]): string {
  const what = item.kind === "module" ? flow.structure.modules.get(item.path) : countOf(item);
  const news = what && !item.title.endsWith(what) && what.slice(0, LONGEST_TITLE);
  return [news, ...notes].filter(Boolean).join(" · ");
}

/** A shape is written where it changes: not after a card whose main input had the same. */
function changesShape({ levels, tree }: Scene, trace: Trace): Set<Strand> {
  const text = ({ wire }: Strand) => wireText(tree.flow, trace, wire);
  const changed = new Set<Strand>();
  for (const { strands } of levels) {
    const arriving = groupBy(strands, ({ to }) => to?.key ?? "");
    for (const strand of strands) {
      const { from, wire } = strand;
      if (from !== wire.source || !text(strand)) continue;
      if (wire.kind === "weight" && from.kind !== "vertex") continue;
      if (!arriving.get(from.key)?.some((input) => text(input) === text(strand)))
        changed.add(strand);
    }
  }
  return changed;
}

export function sizesOf(scene: Scene, trace: Trace, saved: boolean, measure: Measure): Sizes {
  const { flow } = scene.tree;
  const notesOf = (item: Item) => (saved ? savedNotes(flow, trace, item) : []);
  const small = (text: string) => measure(text, "small");
  const changed = changesShape(scene, trace);
  return {
    card(item) {
      const [looks, title] = [looksOf(flow, item), measure(titleOf(flow, item), "title")];
      const stopped = item.vertices.some((v) => flow.vertices[v]?.stop === "detached");
      const value = small(stopped ? "detached" : WIDEST_VALUE);
      if (looks === "parameter") {
        const width = Math.ceil(title + value + 2 * INSET + 4);
        return { width, height: PILL_HEIGHT, axis: PILL_HEIGHT / 2 };
      }
      const notes = notesOf(item);
      const last = (item.standsFor ?? item).members.at(-1);
      const worst = last ? small(`${last.title} ${LONGEST_WHY} `) : 0;
      const lines = {
        repeat: [title + small(countOf(item)) + 18, worst + value],
        module: [title, value + 12],
        range: [title, value + 12],
        input: [title + 6, value + 6],
        output: [title + 6, value + 6],
        op: [title, value],
        outside: [title, worst + value],
      }[looks];
      const width = Math.max(...lines.map((line) => line + 2 * INSET), ...notes.map(small));
      const below = notes.length * NOTE_HEIGHT + (looks === "repeat" ? STRIP_HEIGHT : 0);
      return { width: Math.ceil(width), height: CARD_HEIGHT + below, axis: CARD_HEIGHT / 2 };
    },
    header(item) {
      const subtitle = small(subtitleOf(flow, item, notesOf(item)));
      return Math.ceil(measure(titleOf(flow, item), "title") + subtitle + 58);
    },
    label(strand) {
      if (!changed.has(strand)) return 0;
      return Math.ceil(small(wireText(flow, trace, strand.wire))) + stackOf(strand.wire.source);
    },
  };
}
