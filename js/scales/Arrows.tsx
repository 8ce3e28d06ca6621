/** The gutter of data-flow arrows: a spine through the ops, with side lanes for skips. */
import { type Arrow, isWeightRow } from "./flow";
import { FLOW_WIDTH, ROW_HEIGHT } from "./layout";
import type { ScalesState } from "./state";

const SPINE = 24;
const WEIGHTS = 33;

interface ArrowsProps {
  state: ScalesState;
  /** The rows that are drawn, `first` up to but not including `end`. */
  first: number;
  end: number;
  /** The row whose arrows stand out. */
  active: number;
}

export function Arrows({ state, first, end, active }: ArrowsProps) {
  const y = (row: number): number =>
    (Math.min(Math.max(row, first - 1), end) - first + 0.5) * ROW_HEIGHT;
  const path = ({ from, to, lane }: Arrow): string => {
    const [start, stop] = [y(from), y(to)];
    if (lane === 0) return `M${SPINE} ${start + 3}V${stop - 4}m-2.5-3.5l2.5 3.5 2.5-3.5`;
    const down = Math.sign(to - from);
    if (lane < 0) return `M${WEIGHTS} ${start}V${stop - 7 * down}q0 ${7 * down}-6 ${7 * down}`;
    // A skip leaves along the spine and comes back from the side, so that a chain of them reads.
    const x = SPINE - 7 - 5 * lane;
    const out = `M${SPINE} ${start}C${SPINE} ${start + 9 * down} ${x} ${start + 5 * down} ${x} ${start + 17 * down}`;
    return `${out}V${stop - 6 * down}q0 ${6 * down} 6 ${6 * down}H${SPINE - 4}m-3-2.5l3 2.5-3 2.5`;
  };
  const near = state.arrows.value.filter(
    ({ from, to }) => Math.min(from, to) < end && Math.max(from, to) >= first,
  );
  const all = (arrows: Arrow[]): string => [...new Set(arrows.map(path))].join("");
  const dots = state.rows.value
    .slice(first, end)
    .map((row, i) => (row.open ? "" : `M${isWeightRow(row) ? WEIGHTS : SPINE} ${y(first + i)}h0`));
  return (
    <svg
      class="sw-arrows"
      width={FLOW_WIDTH}
      height={(end - first) * ROW_HEIGHT}
      style={{ top: `${first * ROW_HEIGHT}px` }}
      aria-hidden="true"
    >
      <path d={all(near)} />
      <path class="sw-arrows-dots" d={dots.join("")} />
      <path
        class="sw-arrows-active"
        d={all(near.filter(({ from, to }) => from === active || to === active))}
      />
    </svg>
  );
}
