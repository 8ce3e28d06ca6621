/**
 * Gives a plan its real sizes, inner boxes first. Data flows left to right and wraps at the
 * pane's width, so the picture grows only downwards. This is cheap, and needs no Graphviz.
 */
import { type Block, type PlacedStrand, placeBox, type Rect, type Sizes } from "./place-box";
import type { Plan } from "./plan";
import type { Item } from "./tree";

export interface Picture {
  plan: Plan;
  width: number;
  height: number;
  /** Outer boxes first. */
  rects: ReadonlyMap<Item, Rect>;
  open: ReadonlySet<Item>;
  strands: readonly PlacedStrand[];
}

/** What a box's padding and its wrapped wires take from the width left to its children. */
const NESTING = 52;
const NARROWEST = 300;

export function place(plan: Plan, sizes: Sizes, width: number): Picture {
  // Margins grow with the wires that wrap, which are only known afterwards.
  let best = placeWithin(plan, sizes, width);
  let [room, excess] = [width, best.width - width];
  for (let tries = 0; excess > 0 && tries < 3; tries++) {
    room -= Math.min(Math.max(excess, NESTING), 2 * NESTING);
    const next = placeWithin(plan, sizes, room);
    excess = next.width - width;
    if (next.width < best.width) best = next;
  }
  return best;
}

function placeWithin(plan: Plan, sizes: Sizes, width: number): Picture {
  const blocks = new Map<Item, Block>();
  const contents = plan.grids.toReversed().map(({ grid, ys }) => {
    const room = Math.max(width - grid.level.depth * NESTING, NARROWEST);
    const content = placeBox(grid, ys, room, sizes, (i) => blocks.get(i) ?? sizes.card(i));
    blocks.set(grid.level.box, content.block);
    return { box: grid.level.box, ...content };
  });
  const rects = new Map<Item, Rect>();
  const strands: PlacedStrand[] = [];
  for (const { box, block, children, paths } of contents.reverse()) {
    const origin = rects.get(box) ?? { x: 0, y: 0, width: block.width, height: block.height };
    for (const [item, rect] of children) {
      rects.set(item, { ...rect, x: rect.x + origin.x, y: rect.y + origin.y });
    }
    strands.push(...paths.map((path) => ({ ...path, origin })));
  }
  const { width: w = 0, height = 0 } = contents[0]?.block ?? {};
  return { plan, width: w, height, rects, open: new Set(blocks.keys()), strands };
}
