/** Puts a dashboard in a page, and keeps it in tune with its host's theme and keyboard. */
import { render } from "preact";
import { warmUp } from "../graph/engine";
import type { Store } from "../state/store";
import { Shell } from "./Shell";

/** Shows the store inside `element`. The result removes the view. */
export function mount(element: HTMLElement, store: Store): () => void {
  const root = element.appendChild(document.createElement("div"));
  root.className = "scalewidget";
  keepKeys(root);
  keepFocus(root);
  closeOnEscape(root, store);
  const unwatch = watchTheme(root, store);
  render(<Shell store={store} />, root);
  warmUp();
  return () => {
    unwatch();
    render(null, root);
    root.remove();
  };
}

/** Keys pressed in the widget are not notebook commands. Saving still is. */
function keepKeys(root: HTMLElement): void {
  root.dataset.lmSuppressShortcuts = "true";
  // Notebook 7 takes keys on their way down, and its `:focus` shortcuts never look as far as root.
  root.addEventListener("focusin", ({ target }) => {
    (target as Element).setAttribute("data-lm-suppress-shortcuts", "true");
  });
  root.addEventListener("keydown", (event) => {
    event.stopPropagation();
    if (event.key !== "s" || !(event.ctrlKey || event.metaKey)) return;
    const copy = new KeyboardEvent(event.type, event);
    if (root.parentElement?.dispatchEvent(copy) === false) event.preventDefault();
  });
}

/** A control that removes itself hands the keyboard to the view, and not to the page. */
function keepFocus(root: HTMLElement): void {
  const watch = (): void => {
    const held = (root.getRootNode() as Document | ShadowRoot).activeElement;
    requestAnimationFrame(() => {
      if (held?.isConnected || document.activeElement !== document.body) return;
      const heir =
        root.querySelector<HTMLElement>(".sw-stage [tabindex='0']") ??
        root.querySelector<HTMLElement>(".sw-tab[aria-selected=true]");
      heir?.focus({ preventScroll: true });
    });
  };
  for (const type of ["click", "keydown"]) root.addEventListener(type, watch, { capture: true });
}

/** Escape closes the help, else the inspector, except where it clears the search. */
function closeOnEscape(root: HTMLElement, store: Store): void {
  root.addEventListener("keydown", ({ key, target, defaultPrevented }) => {
    if (key !== "Escape" || defaultPrevented || (target as Element).closest(".sw-search")) return;
    if (store.help.peek()) store.help.value = false;
    else store.selected.value = null;
  });
}

/** Hosts name their themes in different ways, so the colour of the background decides. */
function watchTheme(root: HTMLElement, store: Store): () => void {
  const update = (): void => {
    const channels = getComputedStyle(root)
      .backgroundColor.match(/[\d.]+/g)
      ?.map(Number);
    if (!channels) return; // not in the page yet
    const [red = 0, green = 0, blue = 0] = channels;
    const theme = 0.3 * red + 0.59 * green + 0.11 * blue < 128 ? "dark" : "light";
    root.dataset.theme = theme;
    store.theme.value = theme;
  };
  const attributes = new MutationObserver(update);
  for (const host of [document.documentElement, document.body]) {
    attributes.observe(host, { attributes: true });
  }
  const attached = new ResizeObserver(update);
  attached.observe(root);
  const system = matchMedia("(prefers-color-scheme: dark)");
  system.addEventListener("change", update);
  update();
  return () => {
    attributes.disconnect();
    attached.disconnect();
    system.removeEventListener("change", update);
  };
}
