/** The Graph view's own state. It is kept per store, so it outlives a tab switch. */
import { batch, computed, signal } from "@preact/signals";
import { findingsOf } from "../findings/state";
import { groupBy } from "../state/groupBy";
import type { Direction } from "../state/protocol";
import type { Store } from "../state/store";
import { Camera } from "./camera";
import { buildFlow } from "./flow";
import { reach, verticesOf } from "./reach";
import { boxesAround, buildTree, type Item, isModule } from "./tree";

export class GraphState {
  readonly direction = signal<Direction | null>(null);
  readonly bookkeeping = signal(false);
  readonly saved = signal(false);
  readonly camera = new Camera();
  /** The key of the box in focus. */
  readonly focusKey = signal<string | null>(null);
  /** The keys of open repeats and ranges. Modules follow `store.expanded`. */
  private readonly unfolded = signal<ReadonlySet<string>>(new Set());
  /** The key of the item last clicked, revealed or reached by keyboard, which the camera follows. */
  readonly anchor = signal<string | null>(null);
  readonly cursorId = `sw-graph-cursor-${Math.random().toString(36).slice(2)}`;
  private followed: string | null = null;

  private readonly structure = computed(() => this.store.trace.value?.structure);

  readonly tree = computed(() => {
    const structure = this.structure.value;
    return structure ? buildTree(buildFlow(structure, this.bookkeeping.value)) : null;
  });

  readonly focus = computed(
    () => this.tree.value?.boxes.find(({ key }) => key === this.focusKey.value) ?? null,
  );

  /** A fold is also open around a module that is open, unless that is one call among many. */
  readonly isOpen = computed(() => {
    const [expanded, unfolded] = [this.store.expanded.value, new Set(this.unfolded.value)];
    const open = this.tree.value?.boxes.filter((b) => b.kind === "module" && expanded.has(b.opens));
    for (const [box, again] of groupBy(open ?? [], ({ path }) => path).values()) {
      if (box && !again) for (const { key } of boxesAround(box)) unfolded.add(key);
    }
    return (box: Item) => (box.kind === "module" ? expanded.has(box.opens) : unfolded.has(box.key));
  });

  /** The selected vertices, alone and with all that feeds them or is fed by them. */
  readonly selection = computed(() => {
    const [flow, name] = [this.tree.value?.flow, this.store.selectedId.value];
    const seeds = flow && name ? verticesOf(flow, name) : [];
    if (!flow || !seeds.length) return null;
    // A finding lights only the way from its op to the loss.
    const isFinding = findingsOf(this.store).active.value !== null;
    const before = isFinding ? new Set(seeds) : reach(flow, seeds, "sources");
    return { name, seeds, before, after: reach(flow, seeds, "targets") };
  });

  constructor(readonly store: Store) {}

  /** The item that the selection means: the one clicked, if a module has several calls. */
  private selectedItem(): Item | undefined {
    const [tree, selection] = [this.tree.value, this.selection.value];
    if (!tree || !selection) return undefined;
    const calls = tree.boxes.filter((box) => isModule(box, selection.name));
    const leaves = selection.seeds.flatMap((seed) => tree.leaves[seed] ?? []);
    const isAnchor = ({ key }: Item) => key === this.anchor.value;
    return [...calls, ...leaves].find(isAnchor) ?? calls[0] ?? leaves.at(-1);
  }

  /** What a click does: opens or closes a box, or selects a vertex. */
  activate(item: Item): void {
    batch(() => {
      this.pointAt(item);
      if (item.kind === "vertex") this.select(item);
      else if (item.kind === "outside") this.focusKey.value = null;
      else if (item.kind === "module") this.toggleModule(item);
      else this.toggleFold(item);
    });
  }

  /** Folds have no name of their own, so they select the module that they are in, if any. */
  select(item: Item): void {
    this.followed = (item.kind === "vertex" ? this.idOf(item) : item.path) || null;
    batch(() => {
      this.pointAt(item);
      this.store.selected.value = this.followed;
    });
  }

  /** The item under the cursor, or else the selection. */
  anchoredItem(): Item | undefined {
    const [tree, key] = [this.tree.value, this.anchor.value];
    const isAnchor = (item: Item) => item.key === key;
    return tree?.boxes.find(isAnchor) ?? tree?.leaves.find(isAnchor) ?? this.selectedItem();
  }

  /** Brings a selection that was made elsewhere into view. */
  follow(): void {
    const name = this.store.selectedId.peek();
    if (name === this.followed) return;
    this.followed = name;
    const item = this.selectedItem();
    if (!item) return;
    const [around, focus] = [boxesAround(item), this.focus.peek()];
    batch(() => {
      if (focus && focus !== item && !around.includes(focus)) this.focusKey.value = null;
      this.unfold(around);
      this.anchor.value = item.key;
    });
  }

  private pointAt(item: Item): void {
    this.camera.touched = true;
    this.anchor.value = item.key;
    this.unfold(boxesAround(item));
  }

  private idOf({ vertices }: Item): string | undefined {
    const flow = this.tree.peek()?.flow;
    const row = flow?.vertices[vertices[0] ?? -1]?.row;
    return flow?.structure.nodes[row ?? -1]?.id;
  }

  private unfold(boxes: readonly Item[]): void {
    const open = this.unfolded.peek();
    const keys = boxes.filter((b) => b.kind !== "module" && !open.has(b.key)).map((b) => b.key);
    if (keys.length) this.unfolded.value = new Set([...open, ...keys]);
  }

  private toggleModule(box: Item): void {
    const closing = box === this.focus.peek();
    if (closing) this.focusKey.value = null;
    if (!closing || this.store.expanded.peek().has(box.opens)) this.store.toggle(box.opens);
  }

  private toggleFold(fold: Item): void {
    if (!this.isOpen.peek()(fold)) {
      this.unfold([fold]);
      return;
    }
    const [unfolded, expanded] = [
      new Set(this.unfolded.peek()),
      new Set(this.store.expanded.peek()),
    ];
    const inside = [fold];
    for (const box of inside) {
      if (box.kind === "module") expanded.delete(box.opens);
      else unfolded.delete(box.key);
      inside.push(...box.children.filter(({ kind }) => kind !== "vertex"));
    }
    this.unfolded.value = unfolded;
    if (expanded.size < this.store.expanded.peek().size) this.store.expanded.value = expanded;
  }
}

const states = new WeakMap<Store, GraphState>();

export function stateOf(store: Store): GraphState {
  const state = states.get(store) ?? new GraphState(store);
  states.set(store, state);
  return state;
}
