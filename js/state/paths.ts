/** Dotted module paths. The root is "", and it is always open. */

export function parentOf(path: string): string {
  return path.slice(0, Math.max(path.lastIndexOf("."), 0));
}

/** The paths from just below the root down to `path` itself. */
export function lineage(path: string): string[] {
  return path ? [...lineage(parentOf(path)), path] : [];
}

export function isWithin(name: string, path: string): boolean {
  return path === "" || name === path || name.startsWith(`${path}.`);
}
