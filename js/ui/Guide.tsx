/** The parts from which each view builds its "How to read this" page. `shell/Help.tsx` shows it. */
import type { ComponentChildren } from "preact";
import "./guide.css";

interface GuideProps {
  /** One or two sentences on what the view shows. */
  summary: ComponentChildren;
  /** An example row, node or chart, with a `Callout` at each thing that a note explains. */
  figure: ComponentChildren;
  /** The text of callouts 1, 2, and so on. */
  notes: readonly ComponentChildren[];
  healthy: readonly ComponentChildren[];
  tryFirst: readonly ComponentChildren[];
}

export function Guide({ summary, figure, notes, healthy, tryFirst }: GuideProps) {
  const items = (all: readonly ComponentChildren[]) => all.map((one, i) => <li key={i}>{one}</li>);
  return (
    <>
      <p>{summary}</p>
      <div class="sw-guide-figure">{figure}</div>
      <ol class="sw-guide-notes">{items(notes)}</ol>
      <h4>What healthy looks like</h4>
      <ul>{items(healthy)}</ul>
      <h4>What to try first</h4>
      <ul>{items(tryFirst)}</ul>
    </>
  );
}

/** A note's number. It sits in the text, or with `at`, at [x, y] percent of the figure. */
export function Callout({ n, at }: { n: number; at?: readonly [number, number] }) {
  const place = at && { position: "absolute", left: `${at[0]}%`, top: `${at[1]}%` };
  return (
    <span class="sw-callout" style={place && { ...place, translate: "-50% -50%" }}>
      {n}
    </span>
  );
}
