/** What the loader and the app agree on. Types only, so that the loader stays tiny. */
import type { AnyModel } from "@anywidget/types";
import type { Traits, Update } from "../state/protocol";

/** `_assets` refers to the widget that holds the app's files. `_digest` is a hash of those. */
export type Model = AnyModel<Traits & { _assets: string; _digest: string }>;

export type Channel = "_snapshot" | "_increment";
export type Deliver = (channel: Channel, update: Update) => void;
