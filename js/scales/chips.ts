/** The words on chips, and how many chips fit in a row. */
import { itemIn, SIDES } from "../compare/align";
import { countFlags, FLAGS, type Flag, isTrouble } from "../state/flags";
import type { Direction } from "../state/protocol";
import type { Store } from "../state/store";
import type { Item } from "../state/tree";
import { formatInteger } from "../ui/format";
import type { Measure } from "../ui/measure";
import { nodesOf } from "./rows";

export const DIRECTION_NAMES = { fwd: "forward", bwd: "backward" } as const;
/** A chip's padding, and the gap after it. */
const AROUND = 11;

export interface Chip {
  direction: Direction;
  /** In a comparison, the run that has it, unless both have. */
  run: string;
  /** The direction, where the flag's own words don't give it. */
  lead: string;
  text: string;
  count: string;
  tone: string;
  title: string;
}

function chipOf([flag, count]: [Flag, number], direction: Direction, run: string): Chip {
  const { text, tone, means } = FLAGS[flag];
  const several = count > 1 && isTrouble(flag);
  const subject = direction === "fwd" ? "The forward value" : "The gradient (backward)";
  return {
    ...{ direction, run, tone },
    lead: flag === "over" || flag === "under" ? direction : "",
    text: tone === "error" && direction === "bwd" ? `${text} grad` : text,
    count: several ? `×${formatInteger(count)}` : "",
    title: `${subject}${several ? ` of each of ${formatInteger(count)} tensors` : ""} ${means}.`,
  };
}

/** The flags of a tensor in one direction, or the counts of those in a branch. Worst first. */
export function chipsOf(store: Store, item: Item, direction: Direction): Chip[] {
  const [pair, trace, format] = [store.pair.value, store.trace.value, store.limits.value];
  if (!pair) {
    const counts = trace ? countFlags(nodesOf(item), trace, format, [direction]) : [];
    return counts.map((count) => chipOf(count, direction, ""));
  }
  const runs = SIDES.flatMap((side) => {
    const own = itemIn(item, pair[side]);
    return own ? { side, counts: countFlags(nodesOf(own), pair[side], format, [direction]) } : [];
  });
  const alike = runs.every(({ counts }) => String(counts) === String(runs[0]?.counts));
  return (alike ? runs.slice(0, 1) : runs).flatMap(({ side, counts }) =>
    counts.map((count) => chipOf(count, direction, alike ? "" : `${side.toUpperCase()}:`)),
  );
}

const wordsOf = ({ run, lead, text, count }: Chip): string =>
  [run, lead, text, count].filter(Boolean).join(" ");

export function chipsWidth(chips: readonly Chip[], measure: Measure): number {
  return chips.reduce((sum, chip) => sum + measure(wordsOf(chip), "chip") + AROUND, 0);
}

/** The worst that fit in `width`, with "over" for "overflow" if need be, and `+2` for the rest. */
export function fitChips(chips: readonly Chip[], width: number, measure: Measure): Chip[] {
  const brief = chips.map((chip) => ({ ...chip, text: chip.text.replace(/flow$/, "") }));
  let tried: Chip[] = [];
  for (let kept = chips.length; kept > 0; kept--) {
    const left = chips.slice(kept);
    const words = { run: "", lead: "", count: "", text: `+${left.length}` };
    const title = left.map(wordsOf).join(", ");
    const more = left.slice(0, 1).map((worst) => ({ ...worst, ...words, title }));
    for (const form of [chips, brief]) {
      tried = [...form.slice(0, kept), ...more];
      if (chipsWidth(tried, measure) <= width) return tried;
    }
  }
  return tried;
}
