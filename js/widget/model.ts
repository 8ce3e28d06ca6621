/** What the loader and the app agree on. Types only, so that the loader stays tiny. */
import type { AnyModel } from "@anywidget/types";
import type { Traits, Update } from "../state/protocol";

/** `_assets` refers to the kernel's shared asset widget. */
export type Model = AnyModel<Traits & { _assets: string }>;

export type Channel = "_snapshot" | "_increment";
export type Deliver = (channel: Channel, update: Update) => void;
