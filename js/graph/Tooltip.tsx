/** All that is known of the card under the pointer. */
import { METRIC_LABELS } from "../state/metrics";
import { formatBytes, formatInteger, formatShape } from "../ui/format";
import type { Size } from "../ui/useSize";
import { nameOf } from "./Drawing";
import { type Gauge, readCard, readingText, resultOf, savedBy, shapeLeaving } from "./readings";
import type { Item } from "./tree";
import type { Point } from "./wire-path";

const STOPS = {
  frozen: "Frozen: it does not require a gradient.",
  detached: "Detached: gradients stop here.",
  "no grad": "It does not require a gradient.",
};
const MOST_LINES = 8;

interface TooltipProps {
  item: Item;
  gauge: Gauge;
  saved: boolean;
  at: Point;
  pane: Size;
}

export function Tooltip({ item: card, gauge, saved, at, pane }: TooltipProps) {
  const item = card.standsFor ?? card;
  const { flow, trace, metric } = gauge;
  const { structure } = flow;
  const result = resultOf(flow, item);
  const vertex = item.kind === "vertex" ? flow.vertices[result] : undefined;
  const shape = shapeLeaving(flow, trace, item, result);
  const labels = new Set(vertex?.nodes.map((node) => structure.graphNodes[node]?.label));
  const facts = [
    item.kind === "module" && structure.modules.get(item.path),
    vertex?.role === "op"
      ? [...labels].slice(-MOST_LINES).join(", ")
      : vertex?.role !== "output" && vertex?.role,
    item.children.length > 0 && `${formatInteger(item.vertices.length)} nodes`,
    shape && formatShape(shape),
  ];
  const { entries, bytes } = savedBy(flow, trace, item.vertices);
  const style = {
    ...(at.x < pane.width / 2 ? { left: at.x + 12 } : { right: pane.width - at.x + 12 }),
    ...(at.y < pane.height / 2 ? { top: at.y + 16 } : { bottom: pane.height - at.y + 12 }),
  };
  return (
    <div class="sw-tooltip" role="tooltip" style={pixels(style)}>
      <strong>{nameOf(gauge, item)}</strong>
      <div class="sw-muted">{facts.filter(Boolean).join(" · ")}</div>
      {(["fwd", "bwd"] as const).map((direction) => {
        const text = readingText(readCard({ ...gauge, direction }, item));
        return (
          <div key={direction} class={`sw-${direction}`}>
            {direction === "fwd" ? "forward" : "gradient"} {METRIC_LABELS[metric]}: {text}
          </div>
        );
      })}
      {vertex?.inner && <div>A step inside this op. Only the op's result is measured.</div>}
      {vertex?.stop && <div>{STOPS[vertex.stop]}</div>}
      {vertex && !vertex.stop && !labels.size && (
        <div>It is not in the graph that backward ran.</div>
      )}
      {vertex && <div>{trace.notes.get(vertex.row ?? -1)}</div>}
      {item.kind === "module" && <div>The numbers are of what the module returned.</div>}
      {vertex?.role === "output" && <div>The tensor that backward() was called on: the loss.</div>}
      {card.kind === "module" && <div class="sw-muted">Click to open, Shift-click to select</div>}
      {card.kind === "outside" && (
        <div class="sw-muted">Outside the module in focus. Click to show the whole graph.</div>
      )}
      {bytes > 0 && <div>Saves {formatBytes(bytes)} for backward</div>}
      {saved &&
        vertex &&
        entries.slice(0, MOST_LINES).map(([name, text], line) => (
          <div key={line} class="sw-muted">
            {name}: {text}
          </div>
        ))}
    </div>
  );
}

const pixels = (sides: Record<string, number | undefined>) =>
  Object.fromEntries(Object.entries(sides).map(([side, value]) => [side, `${value}px`]));
