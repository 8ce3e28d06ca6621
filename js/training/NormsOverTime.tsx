import type { Store } from "../state/store";

export function NormsOverTime(_: { store: Store; name: string }) {
  return null;
}
