/** Wraps a box's columns into rows, as text wraps, and packs each row from top to bottom. */

export interface Column {
  width: number;
  /** How many wires go on to the next column. */
  crossing: number;
  /** It holds a box that wraps itself, whose wires leave far below where they came in. */
  endsRow: boolean;
}

/** The index at which each row starts: few rows, evenly full, cut where few wires cross. */
export function breakRows(columns: readonly Column[], width: number): number[] {
  const best = [{ cost: 0, start: 0 }];
  columns.forEach((last, end) => {
    const isLast = end === columns.length - 1;
    let choice = { cost: Number.POSITIVE_INFINITY, start: end };
    let used = 0;
    for (let start = end; start >= 0; start--) {
      const column = columns[start] as Column;
      used += column.width;
      if (start < end && (used > width || column.endsRow)) break;
      const slack = Math.max(1 - used / width, 0) ** 2;
      const own = isLast ? slack / 4 : slack + 0.3 * last.crossing;
      const cost = (best[start]?.cost ?? 0) + 2 + own;
      if (cost < choice.cost) choice = { cost, start };
    }
    best.push(choice);
  });
  const starts = [];
  for (let end = columns.length; end > 0; end = starts[0] ?? 0)
    starts.unshift(best[end]?.start ?? 0);
  return starts;
}

/** Something in a row, which reaches `above` and `below` the line that its wires come in on. */
export interface Body {
  column: number;
  /** Graphviz's y. */
  wish: number;
  above: number;
  below: number;
  y: number;
}

const CLEARANCE = 8;
/** Lines that Graphviz kept apart stay apart by up to this much, even with nothing between. */
const LONGEST_STEP = 22;

/**
 * Sets each body's y, from 0 down, and returns the row's height. Bodies that Graphviz put on one
 * line stay on one line, and every column keeps its order, whatever their sizes.
 */
export function packRow(bodies: readonly Body[]): number {
  const floors = new Map<number, number>();
  const lines: Body[][] = [];
  for (const body of bodies.toSorted((a, b) => a.wish - b.wish)) {
    const line = lines.at(-1);
    const fits = line?.[0]?.wish === body.wish && !line.some((b) => b.column === body.column);
    if (fits) line.push(body);
    else lines.push([body]);
  }
  let previous: Body | undefined;
  for (const line of lines) {
    const wish = line[0]?.wish ?? 0;
    const least = previous ? previous.y + Math.min(wish - previous.wish, LONGEST_STEP) : 0;
    const y = Math.max(
      least,
      ...line.map(({ column, above }) => (floors.get(column) ?? 0) + above),
    );
    for (const body of line) {
      body.y = y;
      floors.set(body.column, y + body.below + CLEARANCE);
      previous = body;
    }
  }
  return Math.max(CLEARANCE, ...floors.values()) - CLEARANCE;
}

/** Moves a body to `y`, unless it would leave its row, or meet or pass another in its column. */
export function nudge(
  body: Body,
  y: number,
  column: readonly Body[],
  top: number,
  bottom: number,
): void {
  const [from, to] = [Math.min(y, body.y) - body.above, Math.max(y, body.y) + body.below];
  const isInTheWay = (other: Body) =>
    other !== body &&
    other.y + other.below + CLEARANCE / 2 > from &&
    other.y - other.above - CLEARANCE / 2 < to;
  if (from >= top && to <= bottom && !column.some(isInTheWay)) body.y = y;
}
