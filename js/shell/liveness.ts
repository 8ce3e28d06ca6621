/** What the header says of whether a run is still going on. Only "live" is shown in green. */
import type { StatusFrame } from "../state/protocol";
import type { Store } from "../state/store";
import { REPLACED } from "./notices";

/** A run that is tracked or followed stops looking live after this many seconds with no data. */
const QUIET_AFTER = 30;

export interface Liveness {
  text: string;
  tone: "live" | "still" | "warning" | "error";
  means: string;
}

const STATES: Record<StatusFrame["state"], [tone: Liveness["tone"], means: string]> = {
  tracking: ["live", "The model is measured whenever it runs."],
  following: ["live", "A run on disk, read again as it grows."],
  finished: ["still", "The job that wrote this run has ended."],
  detached: ["still", "Tracking has stopped. This is the run as it was left."],
  stored: ["still", "A run loaded from disk."],
  replaced: ["warning", REPLACED],
  failed: ["error", "Tracking stopped after an error of its own. Training was not affected."],
};

function duration(seconds: number): string {
  if (seconds < 60) return `${Math.floor(seconds / 10) * 10} s`;
  if (seconds < 2 * 3600) return `${Math.floor(seconds / 60)} min`;
  return seconds < 48 * 3600
    ? `${Math.floor(seconds / 3600)} h`
    : `${Math.floor(seconds / 86_400)} days`;
}

/** `now` is in seconds, on the kernel's clock. */
export function livenessOf(
  { state, updated }: Pick<StatusFrame, "state" | "updated">,
  kernel: Store["kernel"]["value"],
  now: number,
): Liveness {
  const [tone, means] = STATES[state];
  if (tone !== "live") return { text: state, tone, means };
  if (kernel === "gone") {
    const means = "The kernel was restarted or has stopped. This is the last that it sent.";
    return { text: "kernel gone", tone: "warning", means };
  }
  if (kernel === "unreachable") {
    const means = "The page has lost its connection to the kernel. This is the last that it sent.";
    return { text: "no connection", tone: "warning", means };
  }
  const quiet = now - updated;
  if (quiet < QUIET_AFTER) return { text: state, tone, means };
  const text = `no data for ${duration(quiet)}`;
  return state === "tracking"
    ? { text: `tracking, ${text}`, tone: "still", means }
    : { text, tone: "warning", means: "The job may be slow, stuck or killed." };
}
