/** Says in plain words which step a pane shows. Every pane that shows a capture uses these words. */
import type { Trace } from "./trace";

type Capture = Pick<Trace, "step" | "origin">;

const KINDS: Record<Trace["origin"], string> = {
  probe: "one pass on an example batch, before training",
  step: "a captured step, in which every op was measured",
  replay: "a replay: its batch was run again to find a NaN or inf",
};

/** "the probe", "step 12" or "the replay of step 12", to use inside a sentence. */
export function captureName({ step, origin }: Capture): string {
  if (origin === "probe") return "the probe";
  return origin === "replay" ? `the replay of step ${step}` : `step ${step}`;
}

/** `ScaleWidget.from_tensor` shows a capture that has no model, and so is of no step. */
export function isOfTensor(trace: Trace | undefined): boolean {
  return trace?.origin === "probe" && !trace.structure.modules.size;
}

export interface StepWords {
  /** "This shows", after a word on the step that was wanted if that is another one. */
  lead: string;
  /** What sort of pass the capture is. */
  kind: string;
  /** Whether the capture stands in for another step. */
  standsIn: boolean;
}

/**
 * `wanted` is the step that the user picked, or else the run's latest. `dropped` says that it was
 * captured, but is not among the captures that the browser holds.
 */
export function stepWords(capture: Capture, wanted: number | null, dropped = false): StepWords {
  const standsIn = wanted !== null && wanted !== capture.step;
  const missing = dropped
    ? `Step ${wanted}'s capture is not loaded`
    : `Step ${wanted} was not captured`;
  const lead = standsIn ? `${missing}: this shows` : "This shows";
  return { lead, kind: KINDS[capture.origin], standsIn };
}
