import { expect, test, vi } from "vitest";
import type { Update } from "./protocol";
import { Receiver } from "./receiver";

/** An update with one histogram, whose name tells whether it was applied. */
function update(seq: number, name: string): Update {
  const header = { type: "histogram", name, step: 0, keptSteps: [0], arrays: [] };
  const text = new TextEncoder().encode(JSON.stringify(header));
  return { seq, frames: [new Uint8Array([0, text.length, 0, 0, 0, ...text])] };
}

const names = (receiver: Receiver) => [...receiver.run.histograms.keys()];

test("a snapshot replaces everything, and an older increment is ignored", () => {
  const resync = vi.fn();
  const receiver = new Receiver(resync);
  receiver.snapshot(update(1, "a"));
  receiver.increment(update(2, "b"));
  expect(names(receiver)).toEqual(["a", "b"]);
  receiver.snapshot(update(5, "c"));
  receiver.increment(update(4, "d"));
  expect(names(receiver)).toEqual(["c"]);
  expect(resync).not.toHaveBeenCalled();
});

test("after a gap, increments still apply, and a snapshot is asked for once", () => {
  const resync = vi.fn();
  const receiver = new Receiver(resync);
  receiver.snapshot(update(1, "a"));
  receiver.increment(update(3, "b"));
  receiver.increment(update(6, "c"));
  expect(names(receiver)).toEqual(["a", "b", "c"]);
  expect(resync).toHaveBeenCalledTimes(1);
  receiver.snapshot(update(7, "d"));
  receiver.increment(update(9, "e"));
  expect(resync).toHaveBeenCalledTimes(2);
});

test("a snapshot that is overtaken by the next increment does not undo it", () => {
  const receiver = new Receiver();
  receiver.increment(update(3, "late"));
  receiver.snapshot(update(2, "all"));
  expect(names(receiver)).toEqual(["all", "late"]);
});
