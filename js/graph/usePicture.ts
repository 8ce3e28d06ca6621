/** Keeps a picture laid out for the state and the pane, and the camera steady as it changes. */
import { useSignal } from "@preact/signals";
import { useEffect, useLayoutEffect, useMemo, useRef } from "preact/hooks";
import type { Trace } from "../state/trace";
import type { Measure } from "../ui/measure";
import type { Size } from "../ui/useSize";
import { MARGIN, zoomToFit } from "./camera";
import { solve } from "./engine";
import { sizesOf } from "./labels";
import { type Picture, place } from "./place";
import type { Rect, Sizes } from "./place-box";
import { makePlan, type Plan } from "./plan";
import type { GraphState } from "./state";
import { boxesAround } from "./tree";

/** A picture opens at the first of these that shows all of it. The last is still legible. */
const ZOOMS = [1, 0.92, 0.85];
/** More cards than this fit on no screen. */
const SCREENFUL = 150;
/** A graph that stays small however far it is opened is drawn larger. */
const [FEW_VERTICES, CLOSE_UP] = [16, 1.25];

export function usePicture(state: GraphState, trace: Trace, pane: Size, measure: Measure | null) {
  const [tree, isOpen, focus] = [state.tree.value, state.isOpen.value, state.focus.value];
  const outcome = useSignal<Plan | Error | null>(null);
  useLayoutEffect(() => {
    let wanted = true;
    const finish = (result: Plan | Error) => {
      if (wanted) outcome.value = result;
    };
    if (tree) makePlan(tree, isOpen, focus, solve).then(finish, finish);
    return () => {
      wanted = false;
    };
  }, [tree, isOpen, focus]);
  const plan = outcome.value instanceof Error ? null : outcome.value;

  // While a new structure is being laid out, the old picture keeps the last step that it fits.
  const shown = useRef(trace);
  if (plan?.scene.tree.flow.structure === trace.structure) shown.current = trace;

  const [saved, focused] = [state.saved.value, plan?.scene.focus?.key];
  const { camera } = state;
  const picture = useMemo(() => {
    if (!plan || !measure || !pane.width) return null;
    if (camera.subject !== focused) camera.touched = false;
    camera.subject = focused;
    const sizes = sizesOf(plan.scene, shown.current, saved, measure);
    if (!camera.touched) camera.base = openingZoom(plan, sizes, pane);
    return placeAt(plan, sizes, pane, camera.base);
  }, [plan, measure, saved, pane]);

  useCamera(state, picture, pane);
  const error = outcome.value instanceof Error ? outcome.value : null;
  return { picture, trace: shown.current, error };
}

function placeAt(plan: Plan, sizes: Sizes, pane: Size, zoom: number): Picture {
  return place(plan, sizes, (pane.width - 2 * MARGIN) / zoom);
}

/** If it fits at no legible zoom, it opens at full size and scrolls. */
function openingZoom(plan: Plan, sizes: Sizes, pane: Size): number {
  if (new Set(plan.scene.cards.values()).size > SCREENFUL) return 1;
  const zooms = plan.scene.tree.leaves.length <= FEW_VERTICES ? [CLOSE_UP, ...ZOOMS] : ZOOMS;
  return zooms.find((zoom) => zoomToFit(placeAt(plan, sizes, pane, zoom), pane) >= zoom) ?? 1;
}

/** Where the item with this key is, or the closed box that holds it. */
function locate({ rects, plan }: Picture, key: string | null): Rect | undefined {
  const { boxes, leaves } = plan.scene.tree;
  const item = key ? [...rects.keys(), ...boxes, ...leaves].find((i) => i.key === key) : undefined;
  const visible = item && [item, ...boxesAround(item)].find((box) => rects.has(box));
  return visible && rects.get(visible);
}

function useCamera({ camera, anchor }: GraphState, picture: Picture | null, pane: Size): void {
  const previous = useRef<Picture | null>(null);
  const key = anchor.value;
  useLayoutEffect(() => {
    if (!picture) return;
    Object.assign(camera, { pane, picture: { width: picture.width, height: picture.height } });
    const [before, after] = [previous.current, picture].map((p) => p && locate(p, anchor.peek()));
    if (!camera.touched) camera.centre(Math.min(camera.base, widthZoom(picture, pane)));
    else if (before && after) camera.hold(before, after);
    previous.current = picture;
  }, [picture]);
  // After the held frame is painted, glide to whatever the change pushed out of the pane.
  useEffect(() => {
    if (!picture) return;
    const rect = locate(picture, key);
    const situation = JSON.stringify([key, rect, picture.height, pane.width]);
    // Coming back to the tab must not undo a pan.
    if (rect && (situation !== camera.followed || !camera.steered)) camera.show(rect);
    camera.followed = situation;
  }, [picture, key]);
}

function widthZoom(picture: Picture, pane: Size): number {
  return Math.max((pane.width - 2 * MARGIN) / picture.width, ZOOMS.at(-1) ?? 1);
}
