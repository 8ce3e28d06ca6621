import type { ComponentChildren } from "preact";
import { PairKeys } from "../compare/PairRow";
import { DIRECTIONS } from "../state/protocol";
import { stepName } from "../state/trace";
import { formatInteger, formatNumber } from "../ui/format";
import { markerPath, spanPath } from "./Bar";
import type { ScalesState } from "./state";

function Key({
  text,
  width,
  children,
}: {
  text: string;
  width: number;
  children: ComponentChildren;
}) {
  return (
    <span>
      <svg width={width} height={12} aria-hidden="true">
        {children}
      </svg>
      {text}
    </span>
  );
}

export function Legend({ state }: { state: ScalesState }) {
  const { pinned, trace, pair } = state.store;
  const scale = trace.value?.lossScale ?? 1;
  const markers = (weight: boolean) =>
    DIRECTIONS.map((direction, i) => (
      <path
        key={direction}
        class={`sw-bar-marker sw-${direction}`}
        d={markerPath(direction, weight, 5 + 11 * i, 6)}
      />
    ));
  return (
    <div class="sw-legend">
      {pair.value && <PairKeys />}
      <Key text="activation" width={22}>
        {markers(false)}
      </Key>
      <Key text="weight" width={22}>
        {markers(true)}
      </Key>
      <Key text={`min to max |x|${pair.value ? " in A" : ""}`} width={22}>
        <path class="sw-bar-span" d={spanPath(1, 21, 6, 0, 22)} />
      </Key>
      {!pair.value && (
        <Key text="extremes inside" width={6}>
          <path class="sw-bar-inside" d="M3 6h0" />
        </Key>
      )}
      <Key text="has zeros" width={6}>
        <circle class="sw-bar-zeros" cx={3} cy={6} r={2} />
      </Key>
      {pinned.value && (
        <Key text={`pinned ${stepName(pinned.value)}`} width={10}>
          <path class="sw-bar-ghost" d={markerPath("fwd", false, 5, 6)} />
        </Key>
      )}
      {scale !== 1 && <span>gradients ÷ loss scale {formatNumber(scale)}</span>}
      <span class="sw-legend-count">{formatInteger(state.rows.value.length)} rows</span>
    </div>
  );
}
