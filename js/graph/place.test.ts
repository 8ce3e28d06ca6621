/** From an expansion to a picture, through the real Graphviz. */
import { instance } from "@viz-js/viz";
import { expect, test } from "vitest";
import { groupBy } from "../state/groupBy";
import type { Structure } from "../state/trace";
import { Example, recurrent, tangle, transformer } from "./examples.fixture";
import { buildFlow } from "./flow";
import { readPlain } from "./grid";
import { type Picture, place } from "./place";
import type { Rect, Sizes } from "./place-box";
import { makePlan, type Solver } from "./plan";
import { MOST_ITEMS } from "./scene";
import { buildTree, type Item } from "./tree";

const graphviz = await instance();
const solve: Solver = async (dot) => readPlain(graphviz.renderString(dot, { format: "plain" }));
const treeOf = (structure: Structure) => buildTree(buildFlow(structure, false));
const sizes: Sizes = {
  card: ({ title }) => ({ width: 40 + 6 * title.length, height: 36, axis: 18 }),
  header: () => 90,
  label: ({ from, wire }) => (from === wire.source && wire.id % 2 ? 40 : 0),
};
const MODULES = ["", "a", "a.x", "a.y", "b", "b.z.deep"];
const CASES: [string, Structure][] = [
  ["a transformer", transformer(4)],
  ["a recurrent net", recurrent(20)],
  ...[1, 2, 3, 4].map((seed): [string, Structure] => [
    `tangle ${seed}`,
    tangle(seed, 40, 5, MODULES),
  ]),
];

const overlap = (a: Rect, b: Rect) =>
  a.x < b.x + b.width && b.x < a.x + a.width && a.y < b.y + b.height && b.y < a.y + a.height;

/** The pairs of cards that a reader could join by following drawn lines from end to start. */
function joined({ strands, rects, open }: Picture): string[] {
  const at = (origin: { x: number; y: number }, { x, y }: { x: number; y: number }) =>
    `${Math.round(origin.x + x)},${Math.round(origin.y + y)}`;
  const from = groupBy(strands, ({ origin, start }) => at(origin, start));
  const cards = [...rects].filter(([item]) => !open.has(item));
  const entered = new Map(cards.map(([item, rect]) => [at(rect, { x: 0, y: 18 }), item]));
  return cards.flatMap(([item, rect]) => {
    const points = new Set([at(rect, { x: rect.width, y: 18 })]);
    for (const point of points)
      for (const s of from.get(point) ?? []) points.add(at(s.origin, s.end));
    return [...points]
      .filter((p) => entered.has(p))
      .map((p) => `${item.key} > ${entered.get(p)?.key}`);
  });
}

test.each(CASES)("%s: drawn lines join exactly the cards that edges join", async (_, structure) => {
  const tree = treeOf(structure);
  for (const isOpen of [() => true, (box: Item) => box.vertices.length > 6, () => false]) {
    const picture = place(await makePlan(tree, isOpen, null, solve), sizes, 700);
    const keyOf = (vertex: number) => picture.plan.scene.cards.get(vertex)?.key;
    const edges = tree.flow.vertices.flatMap(({ sources }, target) =>
      sources
        .filter((s) => keyOf(s) !== keyOf(target))
        .map((s) => `${keyOf(s)} > ${keyOf(target)}`),
    );
    expect(new Set(joined(picture))).toEqual(new Set(edges));
  }
});

test.each(CASES)("%s: boxes hold their children, and no two overlap", async (_, structure) => {
  const plan = await makePlan(treeOf(structure), () => true, null, solve);
  for (const width of [560, 900, 1400]) {
    const picture = place(plan, sizes, width);
    for (const { box, children } of plan.scene.levels) {
      const outer = picture.rects.get(box) ?? { x: 0, y: 0, ...picture };
      const rects = children.map((child) => picture.rects.get(child) as Rect);
      for (const rect of rects) {
        expect(Math.min(rect.x - outer.x, rect.y - outer.y)).toBeGreaterThanOrEqual(0);
        expect(rect.x + rect.width).toBeLessThanOrEqual(outer.x + outer.width);
        expect(rect.y + rect.height).toBeLessThanOrEqual(outer.y + outer.height);
        expect(rects.filter((other) => overlap(rect, other))).toEqual([rect]);
      }
    }
  }
});

test.each([560, 900])("a long picture wraps to a pane of %i px", async (width) => {
  const picture = place(
    await makePlan(treeOf(transformer(4)), () => true, null, solve),
    sizes,
    width,
  );
  expect(picture.width).toBeLessThanOrEqual(width);
  expect(picture.width).toBeGreaterThan(width * 0.6);
});

test("equal blocks give Graphviz the same source, with no name in it", async () => {
  const { grids } = await makePlan(treeOf(transformer(4)), () => true, null, solve);
  const blocks = grids.filter(({ grid }) => /^h\.\d$/.test(grid.level.box.path));
  expect(blocks.length).toBe(4);
  expect(new Set(blocks.map(({ grid }) => grid.dot)).size).toBe(1);
  const e = new Example();
  const odd = treeOf(e.finish(e.op('a"];b', "secret", e.parameter("secret"))));
  for (const { grid } of (await makePlan(odd, () => true, null, solve)).grids) {
    expect(grid.dot).not.toMatch(/secret|;b/);
  }
});

test("a module in focus is drawn alone, between its neighbours", async () => {
  const tree = treeOf(transformer(4));
  const focus = tree.boxes.find(({ path }) => path === "h.2") ?? null;
  const { scene } = await makePlan(tree, () => false, focus, solve);
  expect(scene.levels[0]?.children.map(({ kind, title }) => `${kind} ${title}`)).toEqual([
    "outside h.1",
    "module h.2",
    "outside h.3",
  ]);
});

test("an expansion past the budget stays folded", async () => {
  const plan = await makePlan(
    treeOf(tangle(1, 5000, 1)),
    () => true,
    null,
    async () => [],
  );
  expect(plan.refused.length).toBeGreaterThan(0);
  expect(place(plan, sizes, 900).rects.size).toBeLessThanOrEqual(MOST_ITEMS);
  expect(plan.scene.cards.size).toBe(5002);
});

test("a box that Graphviz does not finish stays folded", async () => {
  const slow: Solver = async (dot) => (dot.match(/\[height/g)?.length === 3 ? null : solve(dot));
  const plan = await makePlan(treeOf(transformer(2)), () => true, null, slow);
  expect(plan.refused.map(({ path }) => path)).toEqual(["h.0", "h.1"]);
  expect(plan.scene.levels.map(({ box }) => box.path)).not.toContain("h.0");
});

test("the states that one op gathers share a lane", async () => {
  const { grids } = await makePlan(
    treeOf(recurrent(20)),
    (box) => box.kind === "repeat",
    null,
    solve,
  );
  const columns = groupBy(grids[1]?.grid.slots ?? [], ({ column }) => `${column}`);
  expect(columns.size).toBeGreaterThan(40);
  // A card, the shared weight, and the gathered states.
  expect(Math.max(...[...columns.values()].map(({ length }) => length))).toBe(3);
});
