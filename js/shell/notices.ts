/** What a reader must know about a run, and the capture on screen, to read them rightly. */
import type { Run } from "../state/run";
import type { Trace } from "../state/trace";
import { formatInteger } from "../ui/format";

export const REPLACED = "A newer widget now tracks this model. This is the run as it was left.";
/** After this many steps, a run's only capture could be mistaken for its present state. */
const STALE_AFTER = 20;

export function noticesOf(run: Run, trace: Trace | null | undefined): string[] {
  return [
    ...(run.status?.state === "replaced" ? [REPLACED] : []),
    ...(run.status?.notices ?? []),
    ...(trace ? [...trace.notices, ...ifSkipped(run, trace), ...ifStale(run, trace)] : []),
  ];
}

function ifSkipped({ model }: Run, { step, origin }: Trace): string[] {
  const row = model.get("skipped")?.rows.find(({ first, last }) => first === step && last === step);
  if (!row?.low[0] || origin === "probe") return [];
  return [
    `The gradient scaler skipped step ${step}, so its NaN and inf gradients changed no weight.`,
  ];
}

/** Only until the second capture of training, so that it doesn't come and go all run long. */
function ifStale({ status, traces }: Run, { step, origin }: Trace): string[] {
  const age = (status?.step ?? 0) - step;
  const alone = traces.filter((trace) => trace.origin !== "probe").length === 1;
  if (!status?.interval || origin !== "step" || !alone || age < STALE_AFTER) return [];
  return [
    `Scales and Graph show step ${step}: all ops are captured only every ${formatInteger(status.interval)} steps. Pass a smaller every= to see them more often.`,
  ];
}
