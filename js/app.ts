/** The bundle's entry: all that a host needs to show a run, with or without a widget model. */
import "./ui/theme.css";

export { provideAssets } from "./assets";
export { mount } from "./shell/mount";
export { Receiver } from "./state/receiver";
export { Store } from "./state/store";
export { connect } from "./widget/connect";
