/** How wide the columns of names and flags would like to be. */
import { itemIn } from "../compare/align";
import { findingsOf } from "../findings/state";
import { flagsOf } from "../state/flags";
import { localName } from "../state/trace";
import type { Measure } from "../ui/measure";
import { chipsOf, chipsWidth } from "./chips";
import { INDENT, type Needs } from "./layout";
import { labelOf } from "./rows";
import type { ScalesState } from "./state";

/** The padding and the twisty before a name, and a gap after it. */
const AROUND_NAME = 32;
const [BADGE, ONLY_CHIP] = [20, 50];
/** The column's heading, which is also wider than any grey chip. */
const HEADING = "here or inside";

export function nameNeeds(state: ScalesState, measure: Measure): Omit<Needs, "flags"> {
  const [flat, pair] = [state.flat.value, state.store.pair.value];
  const around = AROUND_NAME + (findingsOf(state.store).located.value.length ? BADGE : 0);
  let [names, wrapped] = [0, 0];
  for (const { item, depth } of state.rows.value) {
    const only = pair && !(itemIn(item, pair.a) && itemIn(item, pair.b)) ? ONLY_CHIP : 0;
    const own = measure(labelOf(item), item.type === "module" ? "title" : "plain");
    const listed = flat && item.type === "tensor" ? item.node : null;
    const whole = listed ? measure(listed.id, "plain") : own;
    names = Math.max(names, around + only + depth * INDENT + whole);
    if (listed) {
      const lines = [listed.module, localName(listed)].map((line) => measure(line, "small"));
      wrapped = Math.max(wrapped, around + only + Math.max(...lines));
    }
  }
  return { names, wrappedNames: flat ? wrapped : null };
}

/** Enough for the counts of the whole model, so that it is the same whichever modules are open. */
export function flagNeeds(state: ScalesState, measure: Measure): number {
  const { store } = state;
  const [root, pair, format] = [state.root.value, store.pair.value, store.limits.value];
  const counted = state.directions.value.map((direction) =>
    chipsWidth(chipsOf(store, root, direction), measure),
  );
  const anyFlag = (pair ? [pair.a, pair.b] : [store.trace.value]).some((trace) =>
    trace?.structure.nodes.some((node) => flagsOf(node, trace, format).length),
  );
  return anyFlag ? Math.max(...counted, measure(HEADING, "chip") + 11) + 4 : 0;
}
