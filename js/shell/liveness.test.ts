import { expect, test } from "vitest";
import { livenessOf } from "./liveness";

test.each([
  ["following", "live", 5, "following", "live"],
  ["following", "live", 47, "no data for 40 s", "warning"],
  ["following", "live", 200, "no data for 3 min", "warning"],
  ["following", "live", 3 * 86_400, "no data for 3 days", "warning"],
  ["tracking", "live", 3 * 3600, "tracking, no data for 3 h", "still"],
  ["tracking", "gone", 0, "kernel gone", "warning"],
  ["following", "unreachable", 0, "no connection", "warning"],
  ["finished", "gone", 200, "finished", "still"],
] as const)("%s, with a kernel that is %s, after %d s", (state, kernel, now, text, tone) => {
  expect(livenessOf({ state, updated: 0 }, kernel, now)).toMatchObject({ text, tone });
});
