/** The number that a card shows, for one step, direction and metric. */
import type { Direction, Metric, Shape } from "../state/protocol";
import { isHarmless, type Trace } from "../state/trace";
import { formatNumber } from "../ui/format";
import type { Flow } from "./flow";
import type { Item, Member } from "./tree";

export interface Reading {
  /** "fault" is a NaN or an infinity; "none" has its reason in `text`. */
  status: "value" | "zero" | "fault" | "none";
  value: number;
  text: string;
}

export interface Gauge {
  flow: Flow;
  trace: Trace;
  direction: Direction;
  metric: Metric;
}

const without = (status: Reading["status"], text: string) => ({ status, value: Number.NaN, text });

function faultAt({ flow, trace, direction }: Gauge, index: number): string | null {
  const vertex = flow.vertices[index];
  const row = vertex?.inner ? -1 : (vertex?.row ?? -1);
  const stats = trace[direction][row];
  if (stats?.nans) return "NaN";
  return stats?.infs && !isHarmless(trace, row, direction) ? "inf" : null;
}

function readVertex(gauge: Gauge, index: number): Reading {
  const { flow, trace, direction, metric } = gauge;
  const vertex = flow.vertices[index];
  if (vertex?.inner) return without("none", "inner");
  const stats = trace[direction][vertex?.row ?? -1];
  if (!stats) {
    if (direction === "fwd" || vertex?.row === null) return without("none", "no value");
    return without("none", vertex?.stop ?? "no grad");
  }
  const fault = faultAt(gauge, index);
  if (fault) return without("fault", fault);
  const value = stats[metric];
  if (Number.isNaN(value)) return without("none", "no value");
  return { status: value ? "value" : "zero", value, text: formatNumber(value, 2) };
}

/** A stretch of vertices reads as its result, unless something in it is not finite. */
function readStretch(gauge: Gauge, vertices: readonly number[], result?: number): Reading {
  const { flow } = gauge;
  const fault = vertices.find((index) => faultAt(gauge, index));
  const reading = readVertex(gauge, fault ?? result ?? vertices.at(-1) ?? -1);
  if (reading.text !== "no grad") return reading;
  const stops = new Set(vertices.map((index) => flow.vertices[index]?.stop));
  const reason = (["detached", "frozen"] as const).find((stop) => stops.has(stop));
  return without("none", reason ?? reading.text);
}

/** The vertex that a card stands for: what a module returned, else the last. */
export function resultOf({ structure, byRow }: Flow, item: Item): number {
  const row = item.kind === "module" ? structure.outputs.get(item.path) : undefined;
  const returned = byRow.get(row ?? -1);
  const held = returned !== undefined && item.vertices.includes(returned);
  return held ? returned : (item.vertices.at(-1) ?? -1);
}

function readMember(gauge: Gauge, { items }: Member): Reading {
  const last = items.at(-1);
  const vertices = items.flatMap((item) => item.vertices);
  return readStretch(gauge, vertices, last && resultOf(gauge.flow, last));
}

export interface CardReading extends Reading {
  /** A repeat reads as its worst member. */
  worst?: Member;
  members?: Reading[];
}

export function readCard(gauge: Gauge, item: Item): CardReading {
  if (!item.members.length) return readStretch(gauge, item.vertices, resultOf(gauge.flow, item));
  const members = item.members.map((member) => readMember(gauge, member));
  const worst = worstOf(members, gauge.direction);
  return { ...(members[worst] as Reading), worst: item.members[worst], members };
}

/**
 * In the order that values flow: the first that is not finite, else the first that is zero, else
 * the one that has drifted by the largest factor from the first.
 */
export function worstOf(readings: readonly Reading[], direction: Direction): number {
  const inOrder = direction === "fwd" ? readings : readings.toReversed();
  const values = inOrder.filter(({ status }) => status === "value");
  const drift = ({ value }: Reading) => Math.abs(Math.log(value / (values[0]?.value ?? 1)));
  const worst =
    inOrder.find(({ status }) => status === "fault") ??
    inOrder.find(({ status }) => status === "zero") ??
    values.reduce((a, b) => (drift(b) > drift(a) ? b : a), values[0] ?? (inOrder[0] as Reading));
  return readings.indexOf(worst);
}

/** The shape with which a vertex's value leaves a card, after any views that are hidden in it. */
export function shapeLeaving(flow: Flow, trace: Trace, card: Item, index: number): Shape | null {
  const returned = card.kind === "module" ? flow.structure.outputs.get(card.path) : undefined;
  if (returned !== undefined && flow.byRow.get(returned) === index)
    return trace.shapes[returned] ?? null;
  const vertex = flow.vertices[index];
  return trace.edgeShapes[vertex?.shapeEdge ?? -1] ?? trace.shapes[vertex?.row ?? -1] ?? null;
}

/** What the functions among these vertices saved for backward. */
export function savedBy(flow: Flow, trace: Trace, vertices: readonly number[]) {
  const nodes = vertices.flatMap((vertex) => flow.vertices[vertex]?.nodes ?? []);
  const entries = nodes.flatMap((node) => trace.saved.get(node) ?? []);
  return { entries, bytes: entries.reduce((sum, [, , bytes]) => sum + bytes, 0) };
}
