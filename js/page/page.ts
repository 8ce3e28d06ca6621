/** The one script of an exported page, which `scalewidget/views/html.py` writes. */
import { startApp } from "../start";
import "./page.css";

/** The page holds all its data as base64, in which no name can be taken for markup. */
function contents(element: Element): Uint8Array<ArrayBuffer> {
  const text = atob(element.textContent);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return bytes;
}

const files = [...document.querySelectorAll<HTMLElement>("script[data-file]")];
const app = await startApp(Object.fromEntries(files.map((f) => [f.dataset.file, contents(f)])));

const frames = [...document.querySelectorAll("script[data-frame]")].map(contents);
const receiver = new app.Receiver();
receiver.snapshot({ seq: 1, frames: frames.map(({ buffer }) => new DataView(buffer)) });
const { run } = receiver;
const store = new app.Store();
store.show({ ...run, status: run.status && { ...run.status, state: "stored" } });

const main = document.querySelector("main");
if (main) {
  main.replaceChildren(); // the static summary
  app.mount(main, store);
}
