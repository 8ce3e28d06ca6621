/** Heavy sources that are bundled apart from the app, and unpacked only when they are needed. */
export type AssetName = "graph-worker";
export type AssetReader = (name: AssetName) => Promise<string>;

let read: AssetReader = (name) => Promise.reject(new Error(`This page has no ${name} asset.`));

/** The host (a widget, or an exported page) says where assets come from before it mounts a view. */
export function provideAssets(reader: AssetReader): void {
  read = reader;
}

export function loadAsset(name: AssetName): Promise<string> {
  return read(name);
}
