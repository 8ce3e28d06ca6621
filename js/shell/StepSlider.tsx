/** Moves through the captured steps. At its right end it follows the latest. */
import type { Store } from "../state/store";
import { stepName, type Trace } from "../state/trace";
import { Icon, IconButton } from "../ui/Icon";

const brief = (trace: Trace): string => stepName(trace).replace("step ", "");

export function StepSlider({ store }: { store: Store }) {
  const traces = store.captures.value;
  const trace = store.trace.value;
  const pinned = store.pinned.value;
  if (!trace) return null;
  const at = traces.indexOf(trace);
  const last = traces.length - 1;
  const go = (index: number): void => {
    store.step.value = index >= last ? null : (traces[index]?.step ?? null);
  };
  const pin = (): void => {
    store.pinned.value = pinned ? null : trace;
  };
  return (
    <div class="sw-steps">
      <span class="sw-muted">capture</span>
      {last > 0 && (
        <>
          <IconButton
            icon="left"
            label="Earlier capture"
            disabled={!at}
            onClick={() => go(at - 1)}
          />
          <input
            type="range"
            aria-label="Captured step"
            aria-valuetext={stepName(trace)}
            min={0}
            max={last}
            value={at}
            onInput={(event) => go(event.currentTarget.valueAsNumber)}
          />
          <IconButton
            icon="right"
            label="Later capture"
            disabled={at === last}
            onClick={() => go(at + 1)}
          />
        </>
      )}
      <output title={`${stepName(trace)}: capture ${at + 1} of ${traces.length}`}>
        {brief(trace)}
      </output>
      {!store.pair.value && (
        <button
          type="button"
          class="sw-button"
          aria-label="Pin"
          aria-pressed={pinned !== null}
          title={pinned ? "Remove the ghost" : "Keep this step as a ghost to compare against"}
          onClick={pin}
        >
          <Icon name="pin" />
          {pinned && brief(pinned)}
        </button>
      )}
    </div>
  );
}
