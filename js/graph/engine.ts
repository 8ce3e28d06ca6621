/**
 * The page's one Graphviz worker, behind a cache. It is replaced if a layout overruns. Where the
 * page's content policy allows no worker, Graphviz runs on the page's own thread.
 */
import { loadAsset } from "../assets";
import { readPlain } from "./grid";
import type { InPage, Reply } from "./worker";

const PATIENCE_MS = 15_000;
const MOST_CACHED = 500;
const MOST_LINKS_IN_PAGE = 500;

const cache = new Map<string, Promise<number[] | null>>();
let script: Promise<string> | undefined;
let worker: Worker | null = null;
let workersRefused = false;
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
  script ??= loadAsset("graph-worker").then((source) => {
    // A classic script, because a page opened from a file may not start a module worker from a blob.
    const classic = source.replaceAll("import.meta.url", "location.href");
    return URL.createObjectURL(new Blob([classic], { type: "text/javascript" }));
  });
  const url = await script;
  let reply = workersRefused ? "refused" : await inWorker(url, dot);
  if (reply === "refused") {
    workersRefused = true;
    reply = await inPage(url, dot);
  }
  if (reply && "error" in reply) throw new Error(reply.error);
  return reply && readPlain(reply.plain);
}

async function inWorker(url: string, dot: string): Promise<Reply | "refused" | null> {
  let timer: ReturnType<typeof setTimeout> | undefined;
  // A content policy refuses a worker with an exception in some browsers, and an event in others.
  const reply = await new Promise<Reply | "refused" | null>((resolve) => {
    worker ??= new Worker(url);
    timer = setTimeout(() => resolve(null), PATIENCE_MS);
    worker.onmessage = ({ data }: MessageEvent<Reply>) => resolve(data);
    worker.onerror = ({ message }) =>
      resolve(message ? { error: message, crashed: true } : "refused");
    worker.postMessage(dot);
  }).catch(() => "refused" as const);
  clearTimeout(timer);
  if (reply && reply !== "refused" && ("plain" in reply || !reply.crashed)) return reply;
  worker?.terminate();
  worker = null;
  return reply;
}

/** Nothing can stop a layout on the page's own thread, so only small ones are begun. */
async function inPage(url: string, dot: string): Promise<Reply | null> {
  if (dot.split("->").length > MOST_LINKS_IN_PAGE) return null;
  await import(url);
  await new Promise((resolve) => setTimeout(resolve)); // lets the page paint between boxes
  return (globalThis as unknown as InPage).scalewidgetLayOut(dot);
}
