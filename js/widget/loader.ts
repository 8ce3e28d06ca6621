/**
 * The widget's `_esm`, which is sent and saved with every widget, and so is tiny. It holds updates
 * from the start, fetches the app from the kernel's shared asset widget, and hands over to it.
 */
import type { AnyWidget } from "@anywidget/types";
import type * as App from "../app";
import { type Files, startApp } from "../start";
import type { Store } from "../state/store";
import type { Channel, Deliver, Model } from "./model";

const CHANNELS: Channel[] = ["_snapshot", "_increment"];
const MISSING =
  "scalewidget is waiting for the kernel to send its display code. If the kernel has stopped, run this cell again.";

// Each widget has its own copy of this module, so the page holds the apps, by asset widget.
const page = globalThis as { scalewidgetApps?: Map<string, Promise<typeof App>> };
page.scalewidgetApps ??= new Map();
const apps = page.scalewidgetApps;

async function start(model: Model, id: string): Promise<typeof App> {
  return startApp((await model.widget_manager.get_model<{ files: Files }>(id)).get("files"));
}

/** The asset widget may be restored after this one, or be closed: then the kernel makes another. */
async function load(model: Model, closed: () => boolean, late: () => void): Promise<typeof App> {
  for (let attempt = 0; ; attempt++) {
    const id = model.get("_assets").replace("IPY_MODEL_", "");
    const app = apps.get(id) ?? start(model, id);
    apps.set(id, app);
    try {
      return await app;
    } catch (error) {
      apps.delete(id);
      if (closed()) throw error;
      if (attempt === 4) {
        console.warn("scalewidget:", error);
        late();
        model.send({ type: "assets" });
      }
      await new Promise((resolve) => setTimeout(resolve, Math.min(50 * 2 ** attempt, 1000)));
    }
  }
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
      const [app, store] = await ready;
      // The static picture is the next output. It comes back into sight when this view is removed.
      const still = `.scalewidget-${model.get("_id")}`;
      const textContent = `${still},.jp-OutputArea-child:has(${still}){display:none!important}`;
      waiting.replaceWith(Object.assign(document.createElement("style"), { textContent }));
      return app.mount(el, store);
    },
  };
};

export default widget;
