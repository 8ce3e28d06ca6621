/** The inspector's section on number formats: what a cast would lose, and the loss scales that fit. */
import { useMemo } from "preact/hooks";
import {
  type Fit,
  fitOf,
  lossScales,
  type Share,
  scaledGradients,
  TOLERATED_FLUSH,
} from "../state/fit";
import { heldScale } from "../state/flags";
import { formatNamed } from "../state/formats";
import { DIRECTIONS } from "../state/protocol";
import type { Store } from "../state/store";
import type { TensorNode, Trace } from "../state/trace";
import { formatPowerOfTwo, formatShare } from "../ui/format";
import "./findings.css";

const LISTED = ["bfloat16", "float16", "float8_e5m2", "float8_e4m3fn", "float4_e2m1fn"];
const FATES: [keyof Fit, string][] = [
  ["flush", "flush to zero"],
  ["subnormal", "go subnormal"],
  ["overflow", "overflow"],
];

interface FitProps {
  store: Store;
  trace: Trace;
  node: TensorNode;
}

export function FormatFit({ store, trace, node }: FitProps) {
  const shown = store.shownFormat.value;
  const chosen = shown === "float32" || shown === "float64" ? "float16" : shown;
  const format = formatNamed(trace.structure.formats, chosen);
  const scales = useMemo(() => lossScales(scaledGradients(trace), format), [trace, format]);
  const fits = (name: string): (Fit | null)[] =>
    DIRECTIONS.map((direction) => {
      const stats = trace[direction][node.index];
      if (!stats || stats.nans + stats.infs === stats.numel) return null;
      return fitOf(stats, formatNamed(trace.structure.formats, name), heldScale(trace, direction));
    });
  if (!fits(chosen).some(Boolean)) return null;
  const gradient = trace.bwd[node.index];
  const choose = (name: string) => () => store.chooseFormat(name);
  return (
    <section class="sw-fit" aria-label="Number formats">
      <table class="sw-stats">
        <thead>
          <tr>
            <th class="sw-inspector-label">If cast to</th>
            <th class="sw-fwd">forward</th>
            <th class="sw-bwd">backward</th>
          </tr>
        </thead>
        <tbody>
          {[...new Set([...LISTED, chosen])].map((name) => (
            <tr key={name} data-current={name === chosen}>
              <th scope="row">
                <button type="button" aria-pressed={name === chosen} onClick={choose(name)}>
                  {formatNamed(trace.structure.formats, name).label}
                </button>
              </th>
              {fits(name).map((shares, i) => (
                <td key={DIRECTIONS[i]}>{shares ? <FitBar shares={shares} /> : "–"}</td>
              ))}
            </tr>
          ))}
          <tr class="sw-fit-of">
            <th colSpan={3}>In {format.label}, the share that would</th>
          </tr>
          {FATES.map(([fate, label]) => (
            <tr key={fate} data-fate={fate}>
              <th scope="row">
                <i data-fate={fate} /> {label}
              </th>
              {fits(chosen).map((shares, i) => (
                <td key={DIRECTIONS[i]}>{shares ? shareText(shares[fate]) : "–"}</td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
      {scales && (
        <dl
          title={`Nothing overflows, and at most ${formatShare(TOLERATED_FLUSH)} is flushed to zero`}
        >
          <dt class="sw-inspector-label">Loss scales that fit {format.label}</dt>
          <dd>
            <span>this gradient</span> {scaleText(gradient ? lossScales([gradient], format) : null)}
          </dd>
          <dd>
            <span>all gradients</span> {scaleText(scales)}
          </dd>
          {trace.lossScale !== 1 && (
            <dd>
              <span>in use</span> {formatPowerOfTwo(Math.round(Math.log2(trace.lossScale)))}
            </dd>
          )}
        </dl>
      )}
    </section>
  );
}

/** Small values are lost on the left and large ones on the right, as on the axis. */
function FitBar({ shares }: { shares: Fit }) {
  const title = FATES.map(([fate, label]) => `${shareText(shares[fate])} ${label}`).join(", ");
  return (
    <span class="sw-fit-bar" role="img" title={title} aria-label={title}>
      {FATES.map(
        ([fate]) =>
          shares[fate][0] > 0 && (
            <i key={fate} data-fate={fate} style={{ width: `${100 * shares[fate][0]}%` }} />
          ),
      )}
    </span>
  );
}

function shareText([, low, high]: Share): string {
  const [least, most] = [formatShare(low), formatShare(high)];
  if (least === most || high < 0.001) return most;
  return low < 0.001 ? `≤${most}` : `${least.replace("%", "")}–${most}`;
}

function scaleText(scales: [number, number] | null): string {
  if (!scales) return "–";
  const [least, greatest] = scales.map(formatPowerOfTwo);
  return scales[0] > scales[1] ? `none; overflows above ${greatest}` : `${least} to ${greatest}`;
}
