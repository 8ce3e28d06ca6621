import { useState } from "preact/hooks";
import type { Store } from "../state/store";
import { localName, type TensorNode } from "../state/trace";
import { formatInteger } from "../ui/format";

const AT_FIRST = 6;
const MORE = 100;

/** Tensors that a click selects. */
export function Links({ store, nodes }: { store: Store; nodes: readonly TensorNode[] }) {
  const [count, setCount] = useState(AT_FIRST);
  return (
    <div class="sw-inspector-links">
      {nodes.slice(0, count).map((node) => (
        <button key={node.id} type="button" class="sw-link" onClick={() => store.reveal(node.id)}>
          {(node.module ? node.id : localName(node))
            .split(/(?<=[.:])/)
            .flatMap((part, i) => [part, <wbr key={i} />])}
        </button>
      ))}
      {nodes.length > count && (
        <button type="button" class="sw-link sw-muted" onClick={() => setCount(count + MORE)}>
          {formatInteger(nodes.length - count)} more
        </button>
      )}
    </div>
  );
}
