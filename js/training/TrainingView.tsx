import type { Store } from "../state/store";

export function TrainingView(_: { store: Store }) {
  return <div class="sw-empty">No training steps yet.</div>;
}
