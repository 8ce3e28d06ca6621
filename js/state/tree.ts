/**
 * The module tree of a trace, in execution order.
 *
 * A module that its parent leaves and enters again gets a branch for each visit, so that order is
 * kept. Where that would make a long list (an unrolled loop), its visits share one branch, and
 * repeats of one line's op share a fold. Children are worked out when a branch is first opened.
 */
import { groupBy } from "./groupBy";
import type { Structure, TensorNode } from "./trace";

/** A list longer than this has its repeats gathered. */
const LONG_LIST = 64;
const FEWEST_FOLDED = 8;

export interface Leaf {
  type: "tensor";
  node: TensorNode;
}

export interface Branch {
  /** A fold holds repeats of one op, and its `path` is no module's. */
  type: "module" | "fold";
  path: string;
  label: string;
  /** Every tensor below, in execution order. */
  nodes: TensorNode[];
  /** Which visit this is, of how many. `visit` is 0 when the branch holds all of them. */
  visit: number;
  visits: number;
  children?: Item[];
}

export type Item = Leaf | Branch;

export function rootOf(nodes: TensorNode[]): Branch {
  return { type: "module", path: "", label: "", nodes, visit: 0, visits: 1 };
}

export function childrenOf(branch: Branch, structure: Structure): Item[] {
  branch.children ??=
    branch.type === "fold"
      ? branch.nodes.map((node) => ({ type: "tensor", node }))
      : arrange(visitsIn(branch), branch.path, structure);
  return branch.children;
}

/** The tensor that stands for a branch: what the module returned, else its last op's output. */
export function outputOf(branch: Branch, { nodes, outputs }: Structure): TensorNode | null {
  const ran = branch.nodes.findLast(({ kind }) => kind === "activation");
  if (!ran) return null;
  // Only the last call's result is recorded, and this branch may be part of an earlier call. A
  // result that is a view may be missing from the branch, so the tensor behind it decides.
  const final = branch.visit === 0 || branch.visit === branch.visits;
  const returned = final ? nodes[outputs.get(branch.path) ?? -1] : undefined;
  let source = returned;
  while (source?.view) source = nodes[source.producers[0] ?? -1];
  if (returned && (!source || source.index <= ran.index)) return returned;
  return branch.nodes.findLast(({ kind, view }) => kind === "activation" && !view) ?? ran;
}

/** The child of module `path` that a tensor lies under, or null if it is the module's own. */
function childPath(node: TensorNode, path: string): string | null {
  if (node.module.length <= path.length) return null;
  const end = node.module.indexOf(".", path.length + 1);
  return end < 0 ? node.module : node.module.slice(0, end);
}

/** Only an op ends a visit: a weight or input from elsewhere goes before the visit that read it. */
function visitsIn({ nodes, path }: Branch): Item[] {
  const items: Item[] = [];
  const add = (node: TensorNode, child: string | null): void => {
    const last = items.at(-1);
    if (child === null) items.push({ type: "tensor", node });
    else if (last?.type === "module" && last.path === child) last.nodes.push(node);
    else
      items.push({
        ...rootOf([node]),
        path: child,
        label: child.slice(path ? path.length + 1 : 0),
      });
  };
  let unread: TensorNode[] = [];
  for (const node of nodes) {
    unread.push(node);
    if (node.kind !== "activation") continue;
    const child = childPath(node, path);
    const last = items.at(-1);
    const running = last?.type === "module" && last.path === child ? items.pop() : undefined;
    const inside = (other: TensorNode): boolean => childPath(other, path) === child;
    for (const other of unread) if (!inside(other)) add(other, childPath(other, path));
    if (running) items.push(running);
    for (const other of unread) if (inside(other)) add(other, child);
    unread = [];
  }
  for (const node of unread) add(node, childPath(node, path));
  return items;
}

function arrange(items: Item[], path: string, structure: Structure): Item[] {
  const groups = groupBy(items, (item) =>
    item.type === "tensor" ? `${path}:${item.node.op}:${item.node.source?.line}` : item.path,
  );
  const placed = new Map<Item, Item[]>();
  for (const [key, group] of groups) {
    const [first] = group;
    if (!first || group.length === 1) continue;
    if (items.length > LONG_LIST && group.length >= FEWEST_FOLDED) {
      const nodes = group.flatMap((item) => (item.type === "tensor" ? [item.node] : item.nodes));
      const like =
        first.type === "tensor" ? { type: "fold" as const, label: first.node.op } : first;
      for (const item of group) placed.set(item, []);
      placed.set(first, [{ ...like, path: key, nodes, visit: 0, visits: group.length }]);
      continue;
    }
    group.forEach((item, i) => {
      if (item.type === "tensor") return;
      Object.assign(item, { visit: i + 1, visits: group.length });
      const members = structure.outputs.has(key) ? null : membersOf(item, structure);
      if (members) placed.set(item, members);
    });
  }
  return items.flatMap((item) => placed.get(item) ?? [item]);
}

/** A list of layers with its parent's ops between them reads best as `layers.0`, op, `layers.1`. */
function membersOf(container: Branch, structure: Structure): Branch[] | null {
  const children = childrenOf(container, structure);
  if (!children.every((child) => child.type === "module")) return null;
  return children.map((child) => {
    const member = child as Branch;
    return { ...member, label: `${container.label}.${member.label}` };
  });
}
