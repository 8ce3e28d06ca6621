/** Runs Graphviz, as a rule in a worker: a DOT source comes in, its "plain" output goes back. */
import { instance } from "@viz-js/viz";

/** After a crash, the worker is not used again. */
export type Reply = { plain: string } | { error: string; crashed?: true };
/** What it adds to the page when it is imported there. A classic worker can have no exports. */
export type InPage = { scalewidgetLayOut: typeof layOut };

const graphviz = instance().catch(() => null);

async function layOut(dot: string): Promise<Reply> {
  const ready = await graphviz;
  if (!ready) return { error: "this page does not allow WebAssembly, or has no memory for it" };
  try {
    return { plain: ready.renderString(dot, { format: "plain" }) };
  } catch (error) {
    return { error: error instanceof Error ? error.message : String(error), crashed: true };
  }
}

if ("document" in globalThis) Object.assign(globalThis, { scalewidgetLayOut: layOut });
else self.onmessage = async ({ data }) => self.postMessage(await layOut(data));
