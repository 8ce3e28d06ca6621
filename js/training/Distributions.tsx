/** How the selection's values, or a logged histogram, are distributed at each captured step. */
import { useSignal } from "@preact/signals";
import { useMemo, useRef } from "preact/hooks";
import { formatInteger, formatNumber, formatShare } from "../ui/format";
import { useSize } from "../ui/useSize";
import { begin, px, useFrame } from "./canvas";
import { inkAt } from "./colors";
import { loggedSlice, PARTS, quantile, type Slice, slicesOf, sum } from "./distribution";
import { paintSlices, sliceBox } from "./paintSlices";
import type { TrainingState } from "./state";

const PART_COLORS = { weights: 0, gradients: 1, activations: 4 };

export function Distributions({ state }: { state: TrainingState }) {
  const { traces, histograms } = state.sideRun.value;
  const focus = state.focus.value;
  const names = [...histograms.keys()];
  const wanted = names.find((name) => name === state.histogram.value);
  const chosen = wanted ?? (traces.length ? null : (names[0] ?? null));
  const logged = chosen === null ? undefined : histograms.get(chosen);
  const strips = useMemo(() => {
    if (logged) return [{ title: "count", color: 2, slices: logged.map(loggedSlice) }];
    return PARTS.map((part) => ({
      title: part,
      color: PART_COLORS[part],
      slices: traces.flatMap((trace) => slicesOf(trace, focus)[part] ?? []),
    })).filter(({ slices }) => slices.length);
  }, [logged, traces, focus]);
  if (!traces.length && !names.length) return null;

  const subject = `|x| by captured step, in ${focus || "the whole model"}`;
  return (
    <section class="sw-distributions" aria-label="Distribution over time">
      <div class="sw-training-bar">
        <span class="sw-chart-title">Distribution</span>
        {names.length ? (
          <select
            class="sw-select"
            aria-label="Distribution"
            value={!logged ? -1 : names.indexOf(chosen ?? "")}
            onChange={(event) => {
              state.histogram.value = names[Number(event.currentTarget.value)] ?? null;
            }}
          >
            {traces.length > 0 && <option value={-1}>{subject}</option>}
            {names.map((name, i) => (
              <option key={name} value={i}>
                {name}
              </option>
            ))}
          </select>
        ) : (
          <span class="sw-chart-note" title={subject}>
            <bdi>{subject}</bdi>
          </span>
        )}
      </div>
      <div class="sw-distributions-strips">
        {strips.map((strip) => (
          <Strip key={strip.title} state={state} exponents={!logged} {...strip} />
        ))}
        {!strips.length && <div class="sw-empty">No captured step holds its tensors.</div>}
      </div>
    </section>
  );
}

interface StripProps {
  state: TrainingState;
  title: string;
  color: number;
  slices: Slice[];
  exponents: boolean;
}

function Strip({ state, title, color, slices, exponents }: StripProps) {
  const area = useRef<HTMLDivElement>(null);
  const canvas = useRef<HTMLCanvasElement>(null);
  const { width, height } = useSize(area);
  const hovered = useSignal(-1);
  const theme = state.store.theme.value;
  useFrame(() => {
    if (!canvas.current || !width || !height) return;
    const ink = inkAt(canvas.current, theme);
    const box = sliceBox(width, height);
    paintSlices(begin(canvas.current, width, height), box, slices, exponents, ink.line(color), ink);
  }, [slices, width, height, theme]);

  const box = sliceBox(width, height);
  const slice = slices[hovered.value];
  const indexAt = (event: MouseEvent) => {
    const x = event.clientX - (area.current?.getBoundingClientRect().left ?? 0) - box.left;
    return Math.floor((x / box.width) * slices.length);
  };
  return (
    <figure aria-label={title} data-slices={slices.length}>
      {exponents && <figcaption style={px({ paddingLeft: box.left })}>{title}</figcaption>}
      <div
        class="sw-chart-area"
        ref={area}
        onPointerMove={(event) => {
          hovered.value = indexAt(event);
          state.cursor.value = slices[hovered.value]?.step ?? null;
        }}
        onPointerLeave={() => {
          hovered.value = -1;
          state.cursor.value = null;
        }}
        onPointerUp={(event) => {
          const picked = slices[indexAt(event)];
          if (picked) state.store.step.value = picked.step;
        }}
      >
        <canvas ref={canvas} />
        {slice && (
          <div
            class="sw-overlay-drag"
            style={px({
              ...box,
              width: box.width / slices.length,
              left: box.left + (hovered.value * box.width) / slices.length,
            })}
          />
        )}
      </div>
      {slice && <Summary {...{ title, slice, exponents }} />}
    </figure>
  );
}

function Summary({ title, slice, exponents }: { title: string; slice: Slice; exponents: boolean }) {
  const at = (share: number) => {
    const edge = quantile(slice, share);
    return formatNumber(exponents ? 2 ** edge : edge, 2);
  };
  const binned = sum(slice.counts);
  const zeros = slice.zeros / (binned + slice.zeros + slice.nonFinite);
  return (
    <div class="sw-tooltip sw-training-tip" role="tooltip">
      <b>
        {exponents && `${title} · `}step {slice.step}
      </b>
      {binned > 0 && (
        <div>
          median ≈ {at(0.5)} · 90% in {at(0.05)} – {at(0.95)}
        </div>
      )}
      {zeros > 0 && <div>besides {formatShare(zeros)} zeros</div>}
      {slice.nonFinite > 0 && <div>{formatInteger(slice.nonFinite)} NaN or inf</div>}
    </div>
  );
}
