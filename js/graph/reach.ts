/** Which vertices a name means, and all that feeds them or is fed by them. */
import { isWithin } from "../state/paths";
import type { Flow } from "./flow";

/** The vertices of a tensor's id or of a module's path. */
export function verticesOf({ structure, vertices, byRow }: Flow, name: string): number[] {
  const row = structure.byId.get(name)?.index;
  const own = vertices.flatMap((vertex, index) => {
    if (row !== undefined) return vertex.row === row && vertex.role !== "output" ? index : [];
    const home = structure.nodes[vertex.row ?? -1]?.module ?? vertex.module;
    return vertex.role !== "output" && isWithin(home, name) ? index : [];
  });
  const standIn = byRow.get(row ?? -1);
  return own.length || standIn === undefined ? own : [standIn];
}

/** The seeds, and every vertex that can be reached from them on one side. */
export function reach({ vertices }: Flow, seeds: number[], side: "sources" | "targets") {
  const found = new Set(seeds);
  for (const index of found) for (const next of vertices[index]?.[side] ?? []) found.add(next);
  return found;
}
