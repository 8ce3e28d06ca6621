/** "Step 12 was not captured: this shows step 1", for any pane that shows a capture's numbers. */
import { isOfTensor, stepWords } from "../state/shownStep";
import type { Store } from "../state/store";
import type { Trace } from "../state/trace";

interface Props {
  store: Store;
  /** The capture that the pane shows. Default: the store's. */
  trace?: Trace | null | undefined;
  /** Leaves out what a captured step is, for a narrow pane. A probe or replay is still explained. */
  brief?: boolean;
}

export function ShownStep({ store, trace = store.trace.value, brief }: Props) {
  if (!trace) return null;
  if (isOfTensor(trace))
    return <div class="sw-shown-step">This shows what one tensor was computed from.</div>;
  const picked = store.step.value;
  const wanted = picked ?? store.latestStep.value;
  const { lead, kind, standsIn } = stepWords(trace, wanted, store.wasCaptured(wanted));
  return (
    <div class="sw-shown-step" data-step={trace.step} data-missed={standsIn && picked !== null}>
      {lead}{" "}
      {trace.origin === "probe" ? (
        <b>the probe</b>
      ) : (
        <b>
          step <output aria-live="off">{trace.step}</output>
        </b>
      )}
      {!(brief && trace.origin === "step") && <span>, {kind}</span>}.
    </div>
  );
}
