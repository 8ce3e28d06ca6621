/** Joins a widget model to a store: updates flow in, and four traits flow both ways. */
import { Receiver } from "../state/receiver";
import type { Store } from "../state/store";
import type { Deliver, Model } from "./model";

export function connect(model: Model, store: Store): Deliver {
  mirrorTraits(model, store);
  const receiver = new Receiver(() => model.send({ type: "resync" }));
  let scheduled = false;
  return (channel, update) => {
    if (channel === "_snapshot") receiver.snapshot(update);
    else receiver.increment(update);
    // A hidden tab gets no frames, so at most one redraw ever waits.
    if (scheduled) return;
    scheduled = true;
    requestAnimationFrame(() => {
      scheduled = false;
      store.show(receiver.run);
    });
  };
}

function mirrorTraits(model: Model, store: Store): void {
  const mirror = <K extends "selected" | "expanded" | "metric" | "view">(
    trait: K,
    read: () => unknown,
    write: () => void,
  ): void => {
    const differs = (): boolean => JSON.stringify(read()) !== JSON.stringify(model.get(trait));
    const pull = (): void => {
      if (differs()) write();
    };
    pull();
    model.on(`change:${trait}`, pull);
    store[trait].subscribe(() => {
      if (!differs()) return;
      model.set(trait, read() as never);
      try {
        model.save_changes();
      } catch {
        // Saved widget state has no kernel to tell, and viewing needs none.
      }
    });
  };
  mirror(
    "expanded",
    () => [...store.expanded.peek()],
    () => {
      store.expanded.value = new Set(model.get("expanded"));
    },
  );
  mirror(
    "selected",
    () => store.selected.peek(),
    () => {
      const name = model.get("selected");
      if (name !== null && store.trace.peek()) store.reveal(name);
      else store.selected.value = name;
    },
  );
  for (const trait of ["metric", "view"] as const) {
    mirror(
      trait,
      () => store[trait].peek(),
      () => {
        store[trait].value = model.get(trait) as never;
      },
    );
  }
}
