/** Places the children and wires of one open box, relative to its own corner. */
import type { Grid, Slot } from "./grid";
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

/** `path`, `start` and `end` are relative to the corner of `origin`, the box it runs through. */
export interface PlacedStrand {
  strand: Strand;
  origin: Rect;
  path: string;
  start: Point;
  end: Point;
  labelled: boolean;
}

/** A card or an open box, as its parent sees it. */
export interface Block {
  width: number;
  height: number;
  axis: number;
  wraps?: boolean;
  /** Where each wire crosses the left or right border. */
  ports?: Map<Wire, number>;
}

/** A slot with a place. */
interface Station extends Body {
  slot: Slot;
  block: Block | null;
  left: number;
  /** Where the column ends, and wires may start to bend. */
  right: number;
  /** The station before it on the same line, and the wire between them. */
  feed?: [Station, Wire];
}

interface Route {
  strand: Strand;
  stops: Station[];
}

interface Column {
  stations: Station[];
  /** The wires that go on to the next column, and where from. */
  wires: Map<Wire, Station>;
  width: number;
  /** If a row ends here, each wire's way to the next. */
  turns: Map<Wire, Turn>;
}

export const HEADER = 24;
const PAD = 10;
const GAP = 26;
const LANE = 5;
const ROW_GAP = 14;

export function placeBox(
  grid: Grid,
  ys: readonly number[],
  room: number,
  sizes: Sizes,
  blockOf: (item: Item) => Block,
) {
  const stations = grid.slots.map((slot): Station => {
    const block = slot.item && blockOf(slot.item);
    const [above, below] = block ? [block.axis, block.height - block.axis] : [1, 1];
    const body = { column: slot.column, wish: ys[slot.index] ?? 0, above, below, y: 0 };
    return { ...body, slot, block, left: 0, right: 0 };
  });
  const routes = [...grid.routes].map(([strand, slots]) => ({
    strand,
    stops: slots.map(({ index }) => stations[index] as Station),
  }));
  const columns = columnsOf(grid.columns, stations, routes);
  const labelled = makeRoomForLabels(columns, routes, sizes);
  const header = grid.level.depth ? sizes.header(grid.level.box) : null;
  const { width, height, wraps } = placeRows(columns, room, header);

  const ports = new Map<Wire, number>();
  const paths = routes.map(({ strand, stops }) => {
    const { wire } = strand;
    const [first, last] = [stops[0] as Station, stops.at(-1) as Station];
    if (!strand.from) ports.set(wire, first.y);
    if (!strand.to) ports.set(wire, last.y);
    const waypoints = stops.map((stop) => {
      const turn = columns[stop.column]?.turns.get(wire);
      return { left: stop.left, right: stop.right, y: exitOf(stop, wire).y, turn };
    });
    const [start, end] = [exitOf(first, wire), { x: last.left, y: exitOf(last, wire).y }];
    return { strand, path: wirePath(start, waypoints), start, end, labelled: labelled.has(strand) };
  });
  const children = stations.flatMap(({ slot, block, left, y }): [Item, Rect][] => {
    if (!slot.item || !block) return [];
    return [[slot.item, { x: left, y: y - block.axis, width: block.width, height: block.height }]];
  });
  const main = grid.level.strands.filter(({ wire }) => wire.kind !== "weight");
  const line = main.find(({ from }) => !from) ?? main.findLast(({ to }) => !to);
  const axis = (line && ports.get(line.wire)) ?? height / 2;
  return { block: { width, height, axis, wraps, ports }, children, paths };
}

function columnsOf(length: number, stations: Station[], routes: Route[]): Column[] {
  const columns = Array.from(
    { length },
    (): Column => ({ stations: [], wires: new Map(), width: 0, turns: new Map() }),
  );
  for (const station of stations) {
    const column = columns[station.column] as Column;
    column.stations.push(station);
    column.width = Math.max(column.width, station.block?.width ?? 0);
  }
  for (const { strand, stops } of routes) {
    stops.slice(1).forEach((stop, i) => {
      const before = stops[i] as Station;
      columns[before.column]?.wires.set(strand.wire, before);
      if (before.wish === stop.wish) stop.feed = [before, strand.wire];
    });
  }
  return columns;
}

/** Returns the strands that get a label: at most one from each card. */
function makeRoomForLabels(columns: Column[], routes: Route[], sizes: Sizes): Set<Strand> {
  const labelled = new Map<Item | null, Strand>();
  for (const { strand, stops } of routes) {
    const label = labelled.has(strand.from) ? 0 : sizes.label(strand);
    if (!label) continue;
    labelled.set(strand.from, strand);
    const [first, next] = stops as [Station, Station];
    const column = columns[first.column] as Column;
    // A label may reach into the gap after its column, unless wires bend there.
    const isLevel = first.wish === next.wish && column.wires.size === 1;
    const end = (first.block?.width ?? 0) + label + (isLevel ? -Math.floor(GAP / 3) : 2);
    column.width = Math.max(column.width, end);
  }
  return new Set(labelled.values());
}

/** `header` is the width of the box's title, or null if it has no frame. */
function placeRows(columns: Column[], room: number, header: number | null) {
  const pad = header === null ? 0 : PAD;
  const margin = (wires: number) => (wires ? PAD + 8 + wires * LANE : pad);
  const [entry, exit, inner] = [
    columns[0] as Column,
    columns.at(-1) as Column,
    columns.slice(1, -1),
  ];
  const wanted = inner.map(({ width, wires, stations }) => ({
    width: width + GAP,
    crossing: wires.size,
    endsRow: stations.some(({ block }) => block?.wraps),
  }));
  const starts = breakRows(wanted, room + GAP - (pad && 2 * margin(1)));
  const wrapped = starts.slice(1).map((start) => wanted[start - 1]?.crossing ?? 0);
  const indent = margin(Math.max(Math.min(entry.stations.length, 2), ...wrapped));

  let [top, width] = header === null ? [0, 0] : [HEADER + 4, header];
  starts.forEach((start, row) => {
    const own = inner.slice(start, starts[row + 1]);
    const isLast = row === starts.length - 1;
    top += settle([...(row ? [] : [entry]), ...own, ...(isLast ? [exit] : [])], top);
    let right = indent - GAP;
    for (const column of own) {
      const left = right + GAP;
      right = left + column.width;
      for (const station of column.stations) Object.assign(station, { left, right });
    }
    const last = own.at(-1) as Column;
    width = Math.max(
      width,
      right + margin(isLast ? Math.min(exit.stations.length, 2) : last.wires.size),
    );
    if (!isLast) top += wrapWires(last, indent, right, top);
  });
  for (const port of exit.stations) Object.assign(port, { left: width, right: width });
  return { width, height: top + pad, wraps: starts.length > 1 };
}

/** Sets the y of all in a row, and returns its height. */
function settle(row: Column[], top: number): number {
  const stations = row.flatMap((column) => column.stations);
  const height = packRow(stations);
  for (const station of stations) station.y += top;
  // Wires leave an open box at their own height. What they feed follows, if there is room.
  for (const { stations: column } of row.slice(1)) {
    for (const station of column) {
      if (station.feed) nudge(station, exitOf(...station.feed).y, column, top, top + height);
    }
  }
  return height;
}

/** Wires keep their order: the topmost goes round the outside. Returns the height they take. */
function wrapWires({ wires, turns }: Column, left: number, right: number, top: number): number {
  const leaving = [...wires].sort((a, b) => exitOf(b[1], b[0]).y - exitOf(a[1], a[0]).y);
  leaving.forEach(([wire], lane) => {
    turns.set(wire, {
      right: right + 12 + lane * LANE,
      across: top + ROW_GAP + lane * LANE,
      left: left - 13 - (leaving.length - 1 - lane) * LANE,
    });
  });
  return 2 * ROW_GAP + Math.max(leaving.length - 1, 0) * LANE;
}

/** Where a wire leaves a station. It comes in at the same height. */
function exitOf({ block, left, y }: Station, wire: Wire): Point {
  const port = block?.ports?.get(wire);
  return { x: left + (block?.width ?? 0), y: block && port ? y - block.axis + port : y };
}
