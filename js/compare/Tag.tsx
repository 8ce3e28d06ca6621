/** The marks that tell the runs apart, and the one for a difference. */
import type { Signal } from "@preact/signals";
import { SIDES, type Side } from "./align";
import { differenceText } from "./difference";
import "./compare.css";

/** A is filled and B is hollow, like their markers. */
export function Tag({ side }: { side: Side }) {
  return (
    <span class="sw-tag" data-side={side}>
      {side.toUpperCase()}
    </span>
  );
}

/** Its tint deepens from 0.1% to a factor of two. */
export function Difference({ size }: { size: number }) {
  const heat = Math.min(Math.max(1 + Math.log10(size) / 3, 0), 1) || 0;
  return (
    <span class="sw-difference" data-quiet={!heat} style={{ "--sw-heat": heat ** 1.5 }}>
      {differenceText(size)}
    </span>
  );
}

/** Chooses the run for a picture that has room for one. */
export function SideSwitch({ side }: { side: Signal<Side> }) {
  return (
    <span class="sw-filters sw-sides">
      <span class="sw-muted">Heatmap and distributions of</span>
      {SIDES.map((one) => (
        <button
          key={one}
          type="button"
          class="sw-button"
          title={`Show run ${one.toUpperCase()} in the heatmap and the distributions`}
          aria-pressed={side.value === one}
          onClick={() => {
            side.value = one;
          }}
        >
          {one.toUpperCase()}
        </button>
      ))}
    </span>
  );
}
