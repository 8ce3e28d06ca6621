/** Takes an expansion through Graphviz. Boxes too big to lay out stay closed. */
import { buildGrid, type Grid, MOST_SLOTS } from "./grid";
import { buildScene, type Scene } from "./scene";
import type { Item, Tree } from "./tree";

/** A scene with each slot's y, by grid. It knows nothing yet of sizes or of the pane. */
export interface Plan {
  scene: Scene;
  grids: readonly { grid: Grid; ys: readonly number[] }[];
  refused: readonly Item[];
  /** Why Graphviz could not run, if so. Each column is then in execution order. */
  failure?: string;
}

export type Solver = (dot: string) => Promise<number[] | null>;

export async function makePlan(
  tree: Tree,
  isOpen: (box: Item) => boolean,
  focus: Item | null,
  solve: Solver,
): Promise<Plan> {
  const tooBig = new Set<Item>();
  let failure: string | undefined;
  for (;;) {
    const scene = buildScene(tree, (box) => !tooBig.has(box) && isOpen(box), focus);
    const before = tooBig.size;
    const grids = await Promise.all(
      scene.levels.map(async (level) => {
        const grid = buildGrid(level);
        const unaided = (error: Error): number[] => {
          failure = error.message;
          return ranksInColumns(grid);
        };
        const ys = grid.slots.length <= MOST_SLOTS ? await solve(grid.dot).catch(unaided) : null;
        if (!ys && level.depth && level.box !== focus) tooBig.add(level.box);
        // What can't be closed is drawn in execution order instead.
        return { grid, ys: ys ?? grid.slots.map(({ index }) => index) };
      }),
    );
    const refused = [...tooBig, ...scene.refused];
    if (tooBig.size === before) return { scene, grids, refused, failure };
  }
}

function ranksInColumns({ slots, columns }: Grid): number[] {
  const taken = new Int32Array(columns);
  return slots.map(({ column }) => (taken[column] as number)++);
}
