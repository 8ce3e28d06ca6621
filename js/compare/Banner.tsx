/** The sentence that says whether and where two runs part, with a link to the place. */
import { batch } from "@preact/signals";
import { scalesState } from "../scales/state";
import type { Run } from "../state/run";
import type { Store } from "../state/store";
import { localName, stepName } from "../state/trace";
import { formatShape } from "../ui/format";
import type { Pair } from "./align";
import { differenceText } from "./difference";
import { lossPartsAt, type Place, type Verdict, verdictOf } from "./parting";
import "./compare.css";

export function Banner({ store }: { store: Store }) {
  const run = store.run.value;
  if (!run.other) return null;
  const verdict = verdictOf(store.pairs.value);
  const shown = store.pair.value;
  const graph = store.view.value === "graph";
  return (
    <div class="sw-verdict" role="status" data-kind={verdict?.kind ?? "none"}>
      <span>
        {verdict ? <Sentence {...{ store, verdict }} /> : <Uncaptured a={run} b={run.other} />}
      </span>
      {shown && (
        <span class="sw-verdict-steps" data-apart={shown.a.step !== shown.b.step}>
          {graph ? "The graph shows run A" : `Showing ${stepsText(shown)}`}
        </span>
      )}
    </div>
  );
}

function stepsText({ a, b }: Pair, ofBoth = " of both"): string {
  if (stepName(a) === stepName(b))
    return `${a.origin === "probe" ? "the " : ""}${stepName(a)}${ofBoth}`;
  return `A's ${stepName(a)} and B's ${a.step === b.step ? "" : "nearest, "}${stepName(b)}`;
}

function Uncaptured({ a, b }: { a: Run; b: Run }) {
  const one = a.traces.length ? "Run B has no" : "Run A has no";
  return (
    <>
      <b>{a.traces.length || b.traces.length ? one : "Neither run has a"} captured step,</b> so ops
      can't be compared. The Training tab has what both recorded.
    </>
  );
}

function Sentence({ store, verdict }: { store: Store; verdict: Verdict }) {
  if (verdict.kind === "unrelated") {
    return (
      <>
        <b>These runs are of unrelated models:</b> few of their tensors share a name. The Training
        tab still compares them.
      </>
    );
  }
  if (verdict.kind === "same") {
    const run = store.run.value;
    const step = lossPartsAt(run, run.other ?? run);
    const [first, second] = verdict.pairs;
    const where = first && !second ? stepsText(first) : `${verdict.pairs.length} captures of both`;
    return (
      <>
        <b>{step === null ? "The runs don't differ." : `The losses part at step ${step}.`}</b> All
        that both measured is the same in {where}.
      </>
    );
  }
  const { place, tolerance, onset } = verdict;
  const limit = `${differenceText(tolerance.size)} allowed for ${tolerance.dtype}`;
  const link = <Link store={store} place={place} />;
  const start = onset && onset.node.id !== place.node.id && (
    <>
      {" "}
      Smaller differences start at <Link store={store} place={onset} />
    </>
  );
  if (verdict.kind === "close") {
    return (
      <>
        <b>The runs stay within the {limit}.</b> The furthest apart is {link} where {why(place)}.
        {start}
      </>
    );
  }
  const past = tolerance.size && place.size < Infinity ? `, past the ${limit}` : "";
  return (
    <>
      <b>The runs part at</b> {link} in {stepsText(place.pair, "")}: {why(place)}
      {past}.{start}
    </>
  );
}

function Link({ store, place }: { store: Store; place: Place }) {
  const { node } = place;
  return (
    <button type="button" class="sw-verdict-link" onClick={() => goTo(store, place)}>
      {node.module ? node.id : localName(node)}
    </button>
  );
}

function why({ pair, node, direction, cause, size }: Place): string {
  if (cause === "a" || cause === "b") return `only ${cause.toUpperCase()} has it`;
  const [a, b] = [pair.a, pair.b].map((trace) => {
    const index = trace.structure.byId.get(node.id)?.index ?? -1;
    return { shape: formatShape(trace.shapes[index] ?? []), stats: trace[direction][index] };
  });
  if (cause === "shape") return `it is ${a?.shape} in A and ${b?.shape} in B`;
  const forward = { input: "the input", parameter: "the weight", activation: "the output" };
  const what = direction === "fwd" ? forward[node.kind] : "the gradient";
  if (size < Infinity) return `${what} differs by ${differenceText(size)}`;
  const state = (side: typeof a): string => {
    if (!side?.stats) return "is missing";
    const { nans, infs, rms } = side.stats;
    if (nans || infs)
      return `holds ${[nans && "NaN", infs && "inf"].filter(Boolean).join(" and ")}`;
    return rms ? "is finite" : "is zero";
  };
  return `${what} ${state(a)} in A and ${state(b)} in B`;
}

function goTo(store: Store, { pair, node, direction }: Place): void {
  const { shown } = scalesState(store);
  const kind = node.kind === "parameter" ? "weights" : "activations";
  batch(() => {
    shown.value = { ...shown.value, [kind]: true, [direction]: true };
    store.search.value = "";
    store.view.value = "scales";
    store.step.value = pair === store.pairs.value.at(-1) ? null : pair.a.step;
    store.reveal(node.id);
  });
}
