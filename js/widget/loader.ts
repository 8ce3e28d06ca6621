/**
 * The widget's `_esm`, which is sent and saved with every widget, and so is tiny. It holds updates
 * from the start, fetches the app from the kernel's asset widget, and hands over to it.
 */
import type { AnyWidget } from "@anywidget/types";
import type * as App from "../app";
import { type Files, startApp } from "../start";
import type { Store } from "../state/store";
import type { Channel, Deliver, Model } from "./model";

const CHANNELS: Channel[] = ["_snapshot", "_increment"];
const MISSING =
  "scalewidget is waiting for the kernel to send its display code. If the kernel has stopped, run this cell again.";
const ELSEWHERE = "w.run.save_html(path) writes the dashboard to a file instead.";

// Each widget has its own copy of this module, so the page holds the apps, by their files' digest.
const page = globalThis as { scalewidgetApps?: Map<string, Promise<typeof App>> };
page.scalewidgetApps ??= new Map();
const apps = page.scalewidgetApps;

/** Null if the page has no asset widget, or has only its saved state without the binary parts. */
async function findFiles(model: Model): Promise<Files | null> {
  try {
    const id = model.get("_assets").replace("IPY_MODEL_", "");
    const files = (await model.widget_manager.get_model<{ files: Files }>(id)).get("files");
    return files["app.js"] ? files : null;
  } catch {
    return null;
  }
}

/** The asset widget may be restored after this one, or never: then the kernel sends the files. */
async function load(model: Model, closed: () => boolean, late: () => void): Promise<typeof App> {
  const digest = model.get("_digest");
  let sent: Files | undefined;
  model.on("msg:custom", ({ type, names }: { type: string; names: string[] }, buffers) => {
    if (type !== "assets") return;
    sent = Object.fromEntries(names.map((name, i) => [name, buffers[i] as BlobPart]));
  });
  for (let attempt = 0; !closed(); attempt++) {
    const files = apps.has(digest) ? null : (sent ?? (await findFiles(model)));
    const app = apps.get(digest) ?? (files && startApp(files));
    if (app) {
      apps.set(digest, app);
      return app;
    }
    if (attempt === 4) {
      late();
      try {
        model.send({ type: "assets" });
      } catch {
        // Saved widget state has no kernel to ask.
      }
    }
    await new Promise((resolve) => setTimeout(resolve, Math.min(50 * 2 ** attempt, 1000)));
  }
  throw new Error("the widget was closed");
}

const widget: AnyWidget = () => {
  let ready: Promise<[typeof App, Store]>;
  let onLate: () => void;
  const late = new Promise<void>((resolve) => {
    onLate = resolve;
  });
  return {
    initialize(props) {
      const model = props.model as Model;
      let held: Parameters<Deliver>[] = [];
      let deliver: Deliver = (channel, update) => {
        if (channel === "_snapshot") held = held.filter(([, { seq }]) => seq > update.seq);
        held.push([channel, update]);
      };
      for (const channel of CHANNELS) {
        deliver(channel, model.get(channel));
        model.on(`change:${channel}`, () => deliver(channel, model.get(channel)));
      }
      let closed = false;
      ready = load(model, () => closed, onLate).then((app) => {
        const store = new app.Store();
        deliver = app.connect(model, store, () => closed);
        // These were sent a while ago, so they say nothing of the kernel's clock.
        for (const [to, update] of held.splice(0)) deliver(to, { ...update, time: undefined });
        return [app, store];
      });
      ready.catch(() => {}); // a view reports it
      return () => {
        closed = true;
      };
    },
    async render({ el, model }) {
      const waiting = el.appendChild(document.createElement("div"));
      late.then(() => waiting.append(MISSING));
      const loaded = await ready.catch((error) => {
        waiting.textContent = `scalewidget could not start in this page (${error}). ${ELSEWHERE}`;
      });
      if (!loaded) return;
      const [app, store] = loaded;
      // The static picture is the next output. It comes back into sight when this view is removed.
      const still = `.scalewidget-${model.get("_id")}`;
      const textContent = `${still},.jp-OutputArea-child:has(${still}){display:none!important}`;
      waiting.replaceWith(Object.assign(document.createElement("style"), { textContent }));
      // The page's style sheets don't reach into a shadow root, which is where marimo puts a view.
      const styles = document.getElementById("scalewidget-style")?.cloneNode(true);
      if (styles && el.getRootNode() instanceof ShadowRoot) el.append(styles);
      return app.mount(el, store);
    },
  };
};

export default widget;
