import type { Store } from "../state/store";

export function ScalesView({ store }: { store: Store }) {
  return <div class="sw-empty">{store.trace.value?.structure.nodes.length ?? 0} tensors</div>;
}
