/** Where in a trace a finding lies, and which tensors its fault runs through. */
import { isWithin } from "../state/paths";
import type { Finding } from "../state/protocol";
import type { Structure } from "../state/trace";

/** What a click on the finding selects: its tensor, else its module, if that is not the root. */
export function targetOf({ id, module }: Finding, structure: Structure | undefined): string | null {
  return id !== null && structure?.byId.has(id) ? id : module || null;
}

/** A row or a box. Only one that is closed shows the findings inside it. */
export interface Place {
  /** The module that it is, or lies in. Null for a single tensor. */
  path: string | null;
  /** Whether the tensor of this index is one of its own. */
  holds(index: number): boolean;
  open: boolean;
}

export interface Located {
  finding: Finding;
  /** Its tensor; for a finding about a whole module, the module's first op. */
  anchor: number;
  wholeModule: boolean;
}

export function locate(findings: readonly Finding[], structure: Structure): Located[] {
  return findings.flatMap((finding): Located[] => {
    const target = targetOf(finding, structure);
    if (target === null) return [];
    const tensor = structure.byId.get(target);
    const inside = tensor ? [] : structure.nodes.filter(({ module }) => isWithin(module, target));
    const node = tensor ?? inside.find(({ kind, view }) => kind === "activation" && !view);
    return node ? [{ finding, anchor: node.index, wholeModule: !tensor }] : [];
  });
}

export function findingsAt(located: readonly Located[], { path, holds, open }: Place): Finding[] {
  const shows = ({ finding, anchor, wholeModule }: Located): boolean => {
    if (!wholeModule) return !open && holds(anchor);
    if (path === null || !holds(anchor)) return false;
    return open ? finding.module === path : isWithin(finding.module ?? "", path);
  };
  return located.filter(shows).map(({ finding }) => finding);
}

/** The tensors from this one to the loss; with no backward pass, all that it feeds. */
export function pathToLoss({ nodes, roots }: Structure, start: number): Set<number> {
  const fed = new Set([start]);
  for (const index of fed) for (const next of nodes[index]?.consumers ?? []) fed.add(next);
  if (!roots.length) return fed;
  const path = new Set(roots.filter((root) => fed.has(root)));
  for (const index of path) {
    for (const before of nodes[index]?.producers ?? []) if (fed.has(before)) path.add(before);
  }
  return path;
}
