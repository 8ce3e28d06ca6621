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

function faultIn({ trace, direction }: Gauge, row: number): string | null {
  const stats = trace[direction][row];
  if (stats?.nans) return "NaN";
  return stats?.infs && !isHarmless(trace, row, direction) ? "inf" : null;
}

function faultAt(gauge: Gauge, index: number): string | null {
  const vertex = gauge.flow.vertices[index];
  return faultIn(gauge, vertex?.inner ? -1 : (vertex?.row ?? -1));
}

/** `returned` is the tensor to read in place of the vertex's own: a hidden view or copy of it. */
export function readVertex(gauge: Gauge, index: number, returned?: number): Reading {
  const { flow, trace, direction, metric } = gauge;
  const vertex = flow.vertices[index];
  if (vertex?.inner && returned === undefined) return without("none", "inner");
  const row = returned ?? vertex?.row ?? -1;
  const stats = trace[direction][row];
  if (!stats) {
    if (direction === "fwd" || vertex?.row === null) return without("none", "no value");
    return without("none", vertex?.stop ?? "no grad");
  }
  const fault = faultIn(gauge, row);
  if (fault) return without("fault", fault);
  const value = stats[metric];
  if (Number.isNaN(value)) return without("none", "no value");
  return { status: value ? "value" : "zero", value, text: formatNumber(value, 2) };
}

/** A stretch of vertices reads as the result of its `last` item, unless something in it is not finite. */
function readStretch(gauge: Gauge, vertices: readonly number[], last: Item): Reading {
  const { flow } = gauge;
  const fault = vertices.find((index) => faultAt(gauge, index));
  const reading =
    fault === undefined
      ? readVertex(gauge, resultOf(flow, last), returnedBy(flow, last))
      : readVertex(gauge, fault);
  if (reading.text !== "no grad") return reading;
  const stops = new Set(vertices.map((index) => flow.vertices[index]?.stop));
  const reason = (["detached", "frozen"] as const).find((stop) => stops.has(stop));
  return without("none", reason ?? reading.text);
}

/** The tensor that a module's box returned, unless that came from another of its calls. */
function returnedBy({ structure, byRow }: Flow, item: Item): number | undefined {
  const row =
    item.kind === "module"
      ? (structure.outputs.get(item.path) ?? structure.outputs.get(item.opens))
      : undefined;
  return item.vertices.includes(byRow.get(row ?? -1) ?? -1) ? row : undefined;
}

/** The vertex that a card stands for: what a module returned, else the last. */
export function resultOf(flow: Flow, item: Item): number {
  return flow.byRow.get(returnedBy(flow, item) ?? -1) ?? item.vertices.at(-1) ?? -1;
}

function readMember(gauge: Gauge, { items }: Member): Reading {
  const vertices = items.flatMap((item) => item.vertices);
  return readStretch(gauge, vertices, items.at(-1) as Item);
}

export interface CardReading extends Reading {
  /** A repeat reads as the member that `worstOf` picks. */
  worst?: Member;
  /** Why that one, in words that go between its name and its value. */
  why?: string;
  members?: Reading[];
}

/** The longest of a reading's `why`, for which a card leaves room. */
export const LONGEST_WHY = "is smallest:";

export function readCard(gauge: Gauge, card: Item): CardReading {
  const item = card.standsFor ?? card;
  if (!item.members.length) return readStretch(gauge, item.vertices, item);
  const members = item.members.map((member) => readMember(gauge, member));
  const at = worstOf(members, gauge.direction);
  const reading = members[at] as Reading;
  const largest = !members.some(({ value }) => value > reading.value);
  const why = reading.status !== "value" ? "is first with" : largest ? "is largest:" : LONGEST_WHY;
  return { ...reading, worst: item.members[at], why, members };
}

/** A card's second line. */
export function readingText({ status, text, worst, why }: CardReading): string {
  return worst && status !== "none" ? `${worst.title} ${why} ${text}` : text;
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
  const returned = returnedBy(flow, card.standsFor ?? card);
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
