import { expect, test } from "vitest";
import type { Run } from "../state/run";
import type { Trace } from "../state/trace";
import { noticesOf } from "./notices";

function notices(latest: number, captured: number[], skipped: number[] = []): string {
  const traces = captured.map((step) => ({ step, origin: step ? "step" : "probe", notices: [] }));
  const rows = skipped.map((step) => ({ first: step, last: step, low: [1] }));
  const status = { step: latest, interval: 400, notices: [] };
  const run = { status, traces, model: new Map([["skipped", { rows }]]) };
  return noticesOf(run as unknown as Run, traces.at(-1) as unknown as Trace).join(" ");
}

test("a run that has left its only capture far behind says so", () => {
  expect(notices(200, [0, 1])).toMatch(/show step 1: .* every 400 steps/);
  expect(notices(5, [0, 1])).toBe("");
  expect(notices(600, [0, 1, 401])).toBe("");
});

test("a capture of a skipped step explains its NaNs", () => {
  expect(notices(5, [1], [1, 2])).toMatch(/skipped step 1,/);
  expect(notices(5, [1, 3], [1, 2])).toBe("");
});
