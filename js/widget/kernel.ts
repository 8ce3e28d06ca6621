/** Notices that the kernel behind a widget has gone. It can't say so itself when it is killed. */
import type { Store } from "../state/store";
import type { Model } from "./model";

const POLL_MS = 1000;

interface Kernel {
  id: string;
  status: string;
  connectionStatus: string;
  statusChanged?: Record<"connect" | "disconnect", (slot: () => void) => void>;
}

/** What the widget managers of Jupyter and VS Code expose. Colab's and marimo's have no `kernel`. */
interface Manager {
  kernel?: Kernel | null;
  get_model?(id: string): Promise<{ comm_live?: boolean }>;
}

export async function watchKernel(model: Model, store: Store, closed: () => boolean) {
  const manager = (model.widget_manager ?? {}) as unknown as Manager;
  const first = manager.kernel;
  // A widget that was restored from the notebook's file never had a live comm.
  const own = await manager.get_model?.(model.get("_id")).catch(() => undefined);
  const check = (): void => {
    const { kernel } = manager;
    const ended = first && (kernel?.id !== first.id || /dead|restarting/.test(kernel.status));
    const connected = !kernel || kernel.connectionStatus === "connected";
    const gone = ended || own?.comm_live === false;
    store.kernel.value = gone ? "gone" : connected ? "live" : "unreachable";
    if (!gone && !closed()) return;
    clearInterval(timer);
    first?.statusChanged?.disconnect(check);
  };
  const timer = setInterval(check, POLL_MS);
  first?.statusChanged?.connect(check); // a restart can be over between two polls
  check();
}
