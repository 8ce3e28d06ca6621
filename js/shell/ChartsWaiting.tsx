/** Says so when a `norm_chart` has not heard of the selection, because the kernel is busy. */
import { useEffect, useState } from "preact/hooks";
import type { Store } from "../state/store";

/** An idle kernel answers well within this. */
const PATIENCE_MS = 700;

export function ChartsWaiting({ store }: { store: Store }) {
  const [heard] = store.charted.value;
  const behind =
    heard !== undefined && heard !== store.selected.value && store.kernel.value === "live";
  const [late, setLate] = useState(false);
  useEffect(() => {
    setLate(false);
    const timer = behind ? setTimeout(() => setLate(true), PATIENCE_MS) : undefined;
    return () => clearTimeout(timer);
  }, [behind]);
  if (!behind || !late) return null;
  return (
    <div class="sw-waiting" role="status">
      The kernel is busy, so your norm_chart will follow this selection when the cell ends.
    </div>
  );
}
