/** The page's one Graphviz worker, behind a cache. It is replaced if a layout overruns. */
import { loadAsset } from "../assets";
import { readPlain } from "./grid";
import type { Reply } from "./worker";

const PATIENCE_MS = 15_000;
const MOST_CACHED = 500;

const cache = new Map<string, Promise<number[] | null>>();
let worker: Worker | null = null;
let queue: Promise<unknown> = Promise.resolve();

/** The y of each slot of a grid, or null if that takes too long. Rejects if Graphviz can't run. */
export function solve(dot: string): Promise<number[] | null> {
  const result = cache.get(dot) ?? queue.then(() => run(dot));
  if (!cache.delete(dot)) queue = result.catch(() => cache.delete(dot));
  cache.set(dot, result);
  if (cache.size > MOST_CACHED) cache.delete(cache.keys().next().value as string);
  return result;
}

/** Starts Graphviz once the page is idle, so that the first graph need not wait for it. */
export function warmUp(): void {
  const whenIdle = globalThis.requestIdleCallback ?? setTimeout;
  whenIdle(() => solve("digraph{0->1}").catch(() => {})); // the Graph view reports a failure
}

async function run(dot: string): Promise<number[] | null> {
  if (!worker) {
    // A classic worker, because a page opened from a file may not start a module from a blob.
    const source = (await loadAsset("graph-worker")).replaceAll("import.meta.url", "location.href");
    worker = new Worker(URL.createObjectURL(new Blob([source], { type: "text/javascript" })));
  }
  const running = worker;
  let timer: ReturnType<typeof setTimeout> | undefined;
  const reply = await new Promise<Reply | null>((resolve) => {
    timer = setTimeout(() => resolve(null), PATIENCE_MS);
    running.onmessage = ({ data }: MessageEvent<Reply>) => resolve(data);
    running.onerror = ({ message }) => resolve({ error: message || "the worker did not start" });
    running.postMessage(dot);
  });
  clearTimeout(timer);
  if (reply && "plain" in reply) return readPlain(reply.plain);
  running.terminate();
  worker = null;
  if (reply) throw new Error(reply.error);
  return null;
}
