/** Starts the app from its gzipped files, wherever a host keeps them. */
import type * as App from "./app";

export type Files = Record<string, BlobPart | undefined>;

function unpack(files: Files, name: string): Promise<string> {
  const packed = new Blob([files[name] ?? ""]).stream();
  return new Response(packed.pipeThrough(new DecompressionStream("gzip"))).text();
}

export async function startApp(files: Files): Promise<typeof App> {
  const [script, css] = await Promise.all([unpack(files, "app.js"), unpack(files, "app.css")]);
  const style = document.getElementById("scalewidget-style") ?? document.createElement("style");
  document.head.append(Object.assign(style, { id: "scalewidget-style", textContent: css }));
  const url = URL.createObjectURL(new Blob([script], { type: "text/javascript" }));
  const app: typeof App = await import(url).finally(() => URL.revokeObjectURL(url));
  app.provideAssets((name) => unpack(files, `${name}.js`));
  return app;
}
