/** Chooses the modules that are open at first: as much of the model as one screen can show. */
import { groupBy } from "./groupBy";
import { lineage } from "./paths";
import type { Structure } from "./trace";
import { type Branch, childrenOf, type Item, rootOf } from "./tree";

const SCREEN_ROWS = 18;
/** One module that hides much of the model is worth a little scrolling. */
const MOST_ROWS = 56;
const [WORTH_OPENING, WORTH_SCROLLING] = [0.15, 0.3];

export function defaultExpanded(structure: Structure): Set<string> {
  const nodes = structure.nodes.filter((node) => !node.view);
  const open = new Set<string>();
  const opened: Branch[] = [];
  const modules = (items: Item[]): Branch[] =>
    items.filter((item): item is Branch => item.type === "module");
  const size = (group: Branch[]): number => group.reduce((sum, b) => sum + b.nodes.length, 0);

  const top = childrenOf(rootOf(nodes), structure);
  let rows = top.length;
  let closed = modules(top);
  while (closed.length) {
    // Numbered siblings open together or not at all.
    const groups = groupBy(closed, ({ path }) => path.replace(/\d+/g, "#"));
    const group = [...groups.values()].reduce((a, b) => (size(b) > size(a) ? b : a));
    const members = new Set(group);
    closed = closed.filter((branch) => !members.has(branch));
    const share = size(group) / nodes.length;
    if (share < WORTH_OPENING && nodes.length > SCREEN_ROWS) break;
    const children = group.flatMap((branch) => childrenOf(branch, structure));
    const alone = group.length === 1 && share >= WORTH_SCROLLING;
    const scrolls = alone && modules(children).length > children.length / 3;
    if (rows + children.length > (scrolls ? MOST_ROWS : SCREEN_ROWS)) continue;
    rows += children.length;
    opened.push(...group);
    closed = closed.concat(modules(children));
    for (const path of group.flatMap((branch) => lineage(branch.path))) open.add(path);
  }
  // Opening a module onto one closed module shows nothing new.
  for (const branch of opened.reverse()) {
    const [only, other] = childrenOf(branch, structure);
    if (!other && only?.type === "module" && !open.has(only.path)) open.delete(branch.path);
  }
  return open;
}
