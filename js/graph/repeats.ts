/** Finds stretches of a sequence that repeat. */

export interface Repeat {
  start: number;
  period: number;
  count: number;
}

const LONGEST_PERIOD = 200;

/** From left to right, the repeat that covers most, among those that `worthFolding` accepts. */
export function findRepeats<T>(
  items: readonly T[],
  worthFolding: (repeat: Repeat) => boolean,
): Repeat[] {
  const found: Repeat[] = [];
  for (let start = 0; start < items.length; ) {
    let best: Repeat | null = null;
    let covered = 0;
    for (let period = 1; period <= LONGEST_PERIOD && start + 2 * period <= items.length; period++) {
      let end = start + period;
      while (end < items.length && items[end] === items[end - period]) end++;
      const repeat = { start, period, count: Math.floor((end - start) / period) };
      if (repeat.count > 1 && repeat.count * period > covered && worthFolding(repeat)) {
        best = repeat;
        covered = repeat.count * period;
      }
    }
    if (best) found.push(best);
    start += Math.max(covered, 1);
  }
  return found;
}
