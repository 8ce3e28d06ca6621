import { expect, test } from "vitest";
import { captureName, stepWords } from "./shownStep";

test("a capture that stands in for another step says so", () => {
  const first = { step: 1, origin: "step" } as const;
  expect(stepWords(first, 1)).toMatchObject({ lead: "This shows", standsIn: false });
  expect(stepWords(first, 12).lead).toBe("Step 12 was not captured: this shows");
  expect(stepWords(first, 12, true).lead).toBe("Step 12's capture is not loaded: this shows");
});

test("each sort of capture has a name", () => {
  const names = (["probe", "step", "replay"] as const).map((origin) =>
    captureName({ step: 7, origin }),
  );
  expect(names).toEqual(["the probe", "step 7", "the replay of step 7"]);
});
