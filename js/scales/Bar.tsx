/** One direction of one row. */
import type { Direction } from "../state/protocol";
import { type Layout, ZERO_LANE } from "./layout";
import type { Reading } from "./reading";

/** Shapes tell the directions apart without colour, and weights from activations. */
export function markerPath(direction: Direction, weight: boolean, x: number, y: number): string {
  if (weight) return direction === "fwd" ? `M${x} ${y + 5}l5-9h-10z` : `M${x} ${y - 5}l5 9h-10z`;
  if (direction === "bwd") return `M${x} ${y - 5}l5 5-5 5-5-5z`;
  return `M${x - 4} ${y}a4 4 0 1 0 8 0a4 4 0 1 0-8 0z`;
}

/** An open arrowhead at an end of the axis, for something that lies beyond it. */
function beyond(x: number, y: number, side: number): string {
  return `M${x - 3 * side} ${y - 3}l${3 * side} 3l${-3 * side} 3`;
}

export function spanPath(from: number, to: number, y: number, left: number, right: number): string {
  if (to < left || from > right) return "";
  const start = from < left ? beyond(left, y, -1) : `M${from} ${y - 3}v6`;
  const end = to > right ? beyond(right, y, 1) : `M${to} ${y - 3}v6`;
  return `${start}M${Math.max(from, left)} ${y}H${Math.min(to, right)}${end}`;
}

interface BarProps {
  reading: Reading;
  direction: Direction;
  y: number;
  layout: Layout;
}

export function Bar({ reading, direction, y, layout }: BarProps) {
  const { value, span, inside, ghost, weight, fault } = reading;
  const { x, within, left, right } = layout;
  const place = (size: number): number => (size === 0 ? ZERO_LANE / 2 - 1 : within(size));
  const end = place(value);
  const side = value > 0 ? Math.sign(x(value) - end) : 0;
  return (
    <g class={`sw-bar sw-${direction}`} data-mask={reading.mask || undefined}>
      {value > 0 && <rect class="sw-bar-fill" x={left} y={y - 4} width={end - left} height={8} />}
      {inside && !reading.node && (
        <path class="sw-bar-band" d={`M${within(inside[0])} ${y}H${within(inside[1])}`} />
      )}
      {span && <path class="sw-bar-span" d={spanPath(x(span[0]), x(span[1]), y, left, right)} />}
      {reading.zeros && value !== 0 && <circle class="sw-bar-zeros" cx={place(0)} cy={y} r={2} />}
      {ghost >= 0 && value >= 0 && <path class="sw-bar-trail" d={`M${place(ghost)} ${y}H${end}`} />}
      {ghost >= 0 && (
        <path class="sw-bar-ghost" d={markerPath(direction, weight, place(ghost), y)} />
      )}
      {side !== 0 && <path class="sw-bar-beyond" d={beyond(end + 4 * side, y, side)} />}
      {value > 0 && !side && (
        <path class="sw-bar-marker" d={markerPath(direction, weight, end, y)} />
      )}
      {value === 0 && (
        <text class="sw-bar-zero" x={end} y={y}>
          0
        </text>
      )}
      {reading.absent && (
        <text class="sw-bar-absent" x={left + 4} y={y}>
          {reading.absent}
        </text>
      )}
      {fault && (
        <g class="sw-bar-fault" transform={`translate(${right - 10} ${y})`}>
          <rect x={-14} y={-5.5} width={28} height={11} rx={3} />
          <text>{fault}</text>
        </g>
      )}
    </g>
  );
}
