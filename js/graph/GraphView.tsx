import type { Store } from "../state/store";

export function GraphView({ store }: { store: Store }) {
  return <div class="sw-empty">{store.trace.value?.structure.graphNodes.length ?? 0} nodes</div>;
}
