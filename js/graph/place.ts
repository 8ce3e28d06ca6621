/**
 * Gives a plan its real sizes, inner boxes first. Data flows left to right and wraps at the
 * pane's width, so the picture grows only downwards. This is cheap, and needs no Graphviz.
 */
import type { Grid, Slot } from "./grid";
import type { Plan } from "./plan";
import { type Body, breakRows, nudge, packRow } from "./rows";
import type { Strand, Wire } from "./scene";
import type { Item } from "./tree";
import { type Point, type Turn, wirePath } from "./wire-path";

export interface Rect extends Point {
  width: number;
  height: number;
}

export interface Sizes {
  /** A card's size, and how far below its top the wires meet it. */
  card(item: Item): { width: number; height: number; axis: number };
  /** The width of an open box's title. */
  header(item: Item): number;
  /** The width of the shape written on a strand, or 0. */
  label(strand: Strand): number;
}

/** `path`, `start` and `end` are relative to `origin`, the corner of the box it runs through. */
export interface PlacedStrand {
  strand: Strand;
  origin: Point;
  path: string;
  start: Point;
  end: Point;
  labelled: boolean;
}

export interface Picture {
  plan: Plan;
  width: number;
  height: number;
  /** Outer boxes first. */
  rects: ReadonlyMap<Item, Rect>;
  open: ReadonlySet<Item>;
  strands: readonly PlacedStrand[];
}

interface Block {
  width: number;
  height: number;
  axis: number;
  wraps?: boolean;
  /** Where each wire crosses the left or right border. */
  ports?: Map<Wire, number>;
}

interface Station extends Body {
  slot: Slot;
  block: Block | null;
  row: number;
  left: number;
  /** Where the column ends, and wires may start to bend. */
  right: number;
}

export const HEADER = 24;
const PAD = 10;
const GAP = 26;
const LANE = 5;
const ROW_GAP = 14;
/** What a box's padding and its wrapped wires take from the width left to its children. */
const NESTING = 52;
const NARROWEST = 300;

export function place(plan: Plan, sizes: Sizes, width: number): Picture {
  // Margins grow with the wires that wrap, which are only known afterwards.
  let best = placeWithin(plan, sizes, width);
  for (let room = width - 32; best.width > width && room > width - 200; room -= 32) {
    const next = placeWithin(plan, sizes, room);
    if (next.width < best.width) best = next;
  }
  return best;
}

function placeWithin(plan: Plan, sizes: Sizes, width: number): Picture {
  const blocks = new Map<Item, Block>();
  const contents = plan.grids.toReversed().map(({ grid, ys }) => {
    const room = Math.max(width - grid.level.depth * NESTING, NARROWEST);
    const content = placeLevel(grid, ys, room, sizes, (i) => blocks.get(i) ?? sizes.card(i));
    blocks.set(grid.level.box, content.block);
    return { box: grid.level.box, ...content };
  });
  const rects = new Map<Item, Rect>();
  const strands: PlacedStrand[] = [];
  for (const { box, children, paths } of contents.reverse()) {
    const origin = rects.get(box) ?? { x: 0, y: 0 };
    for (const [item, rect] of children) {
      rects.set(item, { ...rect, x: rect.x + origin.x, y: rect.y + origin.y });
    }
    strands.push(...paths.map((path) => ({ ...path, origin })));
  }
  const { width: w = 0, height = 0 } = contents[0]?.block ?? {};
  return { plan, width: w, height, rects, open: new Set(blocks.keys()), strands };
}

function placeLevel(
  grid: Grid,
  ys: readonly number[],
  room: number,
  sizes: Sizes,
  blockOf: (item: Item) => Block,
) {
  const stations = grid.slots.map((slot): Station => {
    const block = slot.item && blockOf(slot.item);
    const [above, below] = block ? [block.axis, block.height - block.axis] : [1, 1];
    const wish = ys[slot.index] ?? 0;
    return {
      slot,
      block,
      column: slot.column,
      wish,
      above,
      below,
      y: 0,
      row: 0,
      left: 0,
      right: 0,
    };
  });
  const routes = [...grid.routes].map(([strand, slots]) => ({
    strand,
    stops: slots.map(({ index }) => stations[index] as Station),
  }));
  const columns = Array.from({ length: grid.columns }, () => ({
    stations: [] as Station[],
    wires: new Map<Wire, Station>(),
    width: 0,
  }));
  const widen = ({ column, block }: Station, extra: number) => {
    const at = columns[column];
    if (at && block) at.width = Math.max(at.width, block.width + extra);
  };
  for (const station of stations) {
    columns[station.column]?.stations.push(station);
    widen(station, 0);
  }
  const labelled = new Map<Item | null, Strand>();
  for (const { strand, stops } of routes) {
    for (const stop of stops.slice(0, -1)) columns[stop.column]?.wires.set(strand.wire, stop);
    const label = labelled.has(strand.from) ? 0 : sizes.label(strand);
    if (!label) continue;
    labelled.set(strand.from, strand);
    // A label may reach into the gap after its column, unless wires bend there.
    const [first, next] = stops as [Station, Station];
    const isLevel = first.wish === next.wish && columns[first.column]?.wires.size === 1;
    widen(first, label + (isLevel ? -GAP / 3 : 2));
  }

  const framed = grid.level.depth > 0;
  const inner = columns.slice(1, -1);
  const wanted = inner.map(({ width, wires, stations }) => ({
    width: width + GAP,
    crossing: wires.size,
    endsRow: stations.some(({ block }) => block?.wraps),
  }));
  const margin = (wires: number) => (wires ? PAD + 8 + wires * LANE : framed ? PAD : 0);
  const borders = [columns[0], columns.at(-1)].map((column) => column?.stations.length ?? 0);
  const starts = breakRows(wanted, room + GAP - (framed ? 2 * margin(1) : 0));
  const wrapped = starts.slice(1).map((start) => wanted[start - 1]?.crossing ?? 0);
  const indent = margin(Math.max(Math.min(borders[0] ?? 0, 2), ...wrapped));

  const feeds = new Map<Station, [Station, Wire]>();
  for (const { strand, stops } of routes) {
    stops.slice(1).forEach((stop, i) => {
      const before = stops[i] as Station;
      if (before.wish === stop.wish) feeds.set(stop, [before, strand.wire]);
    });
  }
  const turns = new Map<string, Turn>();
  let top = framed ? HEADER + 4 : 0;
  let width = framed ? sizes.header(grid.level.box) : 0;
  starts.forEach((start, row) => {
    const end = starts[row + 1];
    const members = columns.slice(row ? start + 1 : 0, end === undefined ? undefined : end + 1);
    const bodies = members.flatMap((column) => column.stations);
    const height = packRow(bodies);
    for (const body of bodies) Object.assign(body, { row, y: body.y + top });
    // Wires leave an open box at their own height. What they feed follows, if there is room.
    for (const { stations: column } of members.slice(1)) {
      for (const body of column) {
        const feed = feeds.get(body);
        if (feed) nudge(body, exitOf(...feed).y, column, top, top + height);
      }
    }
    let x = indent;
    for (const column of inner.slice(start, end)) {
      for (const body of column.stations) Object.assign(body, { left: x, right: x + column.width });
      x += column.width + GAP;
    }
    x -= GAP;
    top += height;
    // Wires that wrap keep their order: the topmost goes round the outside of the others.
    const leaving = end === undefined ? [] : [...(inner[end - 1]?.wires ?? [])];
    leaving.sort((a, b) => exitOf(b[1], b[0]).y - exitOf(a[1], a[0]).y);
    leaving.forEach(([wire], lane) => {
      const left = indent - 13 - (leaving.length - 1 - lane) * LANE;
      const across = top + ROW_GAP + lane * LANE;
      turns.set(`${row} ${wire.id}`, { right: x + 12 + lane * LANE, across, left });
    });
    const wires = end === undefined ? Math.min(borders[1] ?? 0, 2) : leaving.length;
    width = Math.max(width, x + margin(wires));
    if (end !== undefined) top += 2 * ROW_GAP + Math.max(wires - 1, 0) * LANE;
  });
  for (const port of columns.at(-1)?.stations ?? [])
    Object.assign(port, { left: width, right: width });

  const ports = new Map<Wire, number>();
  const paths = routes.map(({ strand, stops }) => {
    const [first, last] = [stops[0] as Station, stops.at(-1) as Station];
    if (!strand.from) ports.set(strand.wire, first.y);
    if (!strand.to) ports.set(strand.wire, last.y);
    const start = exitOf(first, strand.wire);
    const waypoints = stops.map((stop) => ({
      ...{ left: stop.left, right: stop.right, y: exitOf(stop, strand.wire).y },
      turn: turns.get(`${stop.row} ${strand.wire.id}`),
      row: stop.row,
    }));
    const end = { x: last.left, y: exitOf(last, strand.wire).y };
    const path = wirePath(start, waypoints);
    return { strand, path, start, end, labelled: labelled.get(strand.from) === strand };
  });

  const children = stations.flatMap(({ slot, block, left, y }): [Item, Rect][] => {
    if (!slot.item || !block) return [];
    return [[slot.item, { x: left, y: y - block.axis, width: block.width, height: block.height }]];
  });
  const main = routes.filter(({ strand }) => strand.wire.kind !== "weight");
  const line = main.find(({ strand }) => !strand.from) ?? main.findLast(({ strand }) => !strand.to);
  const height = top + (framed ? PAD : 0);
  const axis = (line && ports.get(line.strand.wire)) ?? height / 2;
  const wraps = starts.length > 1;
  return { block: { width, height, axis, wraps, ports }, children, paths };
}

/** Where a wire leaves a station. It comes in at the same height. */
function exitOf({ block, left, y }: Station, wire: Wire): Point {
  const port = block?.ports?.get(wire);
  return { x: left + (block?.width ?? 0), y: block && port ? y - block.axis + port : y };
}
