/** Runs Graphviz off the page's thread: a DOT source comes in, its "plain" output goes back. */
import { instance } from "@viz-js/viz";

export type Reply = { plain: string } | { error: string };

const graphviz = instance();

self.onmessage = async ({ data }: MessageEvent<string>) => {
  let reply: Reply;
  try {
    reply = { plain: (await graphviz).renderString(data, { format: "plain" }) };
  } catch (error) {
    reply = { error: error instanceof Error ? error.message : String(error) };
  }
  self.postMessage(reply);
};
