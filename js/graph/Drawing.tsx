/** A picture as SVG. Only this is redrawn when a step brings new values. */
import type { ComponentChildren } from "preact";
import { Badge } from "../findings/Badge";
import { findingsAt, type Located } from "../findings/locate";
import { groupBy } from "../state/groupBy";
import { Card } from "./Card";
import type { Band } from "./camera";
import type { ColourScale } from "./colour";
import { looksOf, savedNotes, stackOf, subtitleOf, titleOf, wireText } from "./labels";
import type { Marks, Relation } from "./marks";
import type { Picture } from "./place";
import { HEADER, type PlacedStrand, type Rect } from "./place-box";
import { type Gauge, readCard } from "./readings";
import type { Item } from "./tree";

interface DrawingProps {
  picture: Picture;
  gauge: Gauge;
  scale: ColourScale;
  marks: Marks;
  saved: boolean;
  findings: readonly Located[];
  /** The item that the keyboard is on, and the element id that tells screen readers so. */
  cursor: { key: string | null; id: string };
  /** Only what reaches into this is drawn; null draws everything. */
  band: Band | null;
}

/** Wires overlap where they share a lane, so the ones that matter go on top. */
const LAYERS: readonly Relation[] = ["unrelated", undefined, "before", "after"];

export function Drawing(props: DrawingProps) {
  const { picture, gauge, scale, marks, saved, findings, cursor, band } = props;
  const { flow, trace, direction } = gauge;
  const notesOf = (item: Item) => (saved ? savedNotes(flow, trace, item) : []);
  const findingsIn = (item: Item) =>
    findingsAt(findings, {
      path: item.kind === "vertex" ? null : item.path,
      holds: (row) => item.vertices.includes(flow.byRow.get(row) ?? -1),
      open: picture.open.has(item),
    });
  const placed = (item: Item, { x, y }: Rect, children: ComponentChildren) => (
    // biome-ignore lint/a11y/useSemanticElements: SVG has no button element
    <g
      key={item.key}
      class="sw-graph-item"
      role="button"
      id={item.key === cursor.key ? cursor.id : undefined}
      aria-label={nameOf(gauge, item)}
      aria-expanded={item.children.length ? picture.open.has(item) : undefined}
      aria-current={marks.item(item) === "selected"}
      data-key={item.key}
      data-kind={looksOf(flow, item)}
      data-relation={marks.item(item)}
      data-match={marks.matches(item) || undefined}
      transform={`translate(${x} ${y})`}
    >
      {children}
      <Badge findings={findingsIn(item)} x={-7} y={-8} />
    </g>
  );
  const isNear = ({ y, height }: Rect) => !band || (y < band[1] && y + height > band[0]);
  const items = [...picture.rects].filter(([{ key }, rect]) => isNear(rect) || key === cursor.key);
  const nearStrands = picture.strands.filter(({ origin }) => isNear(origin));
  const strands = groupBy(nearStrands, ({ strand }) => marks.strand(strand) ?? "");
  return (
    <g class="sw-graph-drawing">
      <g>
        {items.map(([item, rect]) => {
          if (!picture.open.has(item)) return null;
          const subtitle = subtitleOf(flow, item, notesOf(item));
          const canFocus = item.kind === "module" && item !== picture.plan.scene.focus;
          return placed(
            item,
            rect,
            <Frame {...{ rect, subtitle, canFocus }} title={titleOf(flow, item)} />,
          );
        })}
      </g>
      {LAYERS.map((relation) => (
        <g key={relation ?? ""} class="sw-graph-wires" data-relation={relation}>
          {strands.get(relation ?? "")?.map((strand, i) => (
            <Wire key={i} placed={strand} gauge={gauge} picture={picture} />
          ))}
        </g>
      ))}
      <g>
        {items.map(([item, rect]) => {
          if (picture.open.has(item)) return null;
          const facts = {
            item,
            title: titleOf(flow, item),
            looks: looksOf(flow, item),
            reading: readCard(gauge, item),
          };
          const look = { width: rect.width, notes: notesOf(item), scale, direction };
          return placed(item, rect, <Card {...facts} {...look} />);
        })}
      </g>
    </g>
  );
}

/** A module's path or a tensor's id, as the other views name them. */
export function nameOf({ flow }: Gauge, card: Item): string {
  const item = card.standsFor ?? card;
  if (item.kind === "module") return item.path;
  if (item.kind === "repeat") return `${item.title} × ${item.members.length}`;
  const vertex = item.kind === "vertex" ? flow.vertices[item.vertices[0] ?? -1] : undefined;
  if (vertex?.role === "output") return titleOf(flow, item);
  return flow.structure.nodes[vertex?.row ?? -1]?.id ?? item.title;
}

interface FrameProps {
  title: string;
  rect: Rect;
  subtitle: string;
  canFocus: boolean;
}

function Frame({ title, rect: { width, height }, subtitle, canFocus }: FrameProps) {
  return (
    <>
      <rect class="sw-graph-frame" {...{ width, height }} rx={9} />
      <rect class="sw-graph-header" width={width} height={HEADER} rx={9} />
      <path class="sw-graph-minus" d="M10 12.5h7" />
      <text class="sw-graph-heading" x={22} y={16.5}>
        {title}
        <tspan class="sw-graph-note" dx={6}>
          {subtitle}
        </tspan>
      </text>
      {canFocus && (
        <g class="sw-graph-focus" transform={`translate(${width - HEADER} 0)`}>
          <title>Show only this module (F)</title>
          <rect width={HEADER} height={HEADER} rx={9} />
          <path d="M7 11V8h3M14 8h3v3M17 14v3h-3M10 17H7v-3" />
        </g>
      )}
    </>
  );
}

function Wire({
  placed,
  gauge,
  picture,
}: { placed: PlacedStrand } & Pick<DrawingProps, "gauge" | "picture">) {
  const { strand, origin, path, start, end, labelled } = placed;
  const { flow, trace } = gauge;
  const shape = wireText(flow, trace, strand.wire);
  const arrives = strand.to && !picture.open.has(strand.to);
  const blocked =
    strand.wire.kind !== "stopped" &&
    strand.edges.every(([, to]) => flow.vertices[to]?.stop === "detached");
  const head = blocked ? "m-5 -6h2.5v12h-2.5Z" : "l-6 -3v6Z";
  return (
    <g data-kind={strand.wire.kind} transform={`translate(${origin.x} ${origin.y})`}>
      <path class="sw-graph-wire" d={path}>
        <title>{`${titleOf(flow, strand.wire.source)} ${shape}`}</title>
      </path>
      {arrives && (
        <path class="sw-graph-arrow" data-blocked={blocked} d={`M${end.x} ${end.y}${head}`} />
      )}
      {labelled && (
        <text class="sw-graph-shape" x={start.x + 5 + stackOf(strand.wire.source)} y={start.y - 5}>
          {shape}
        </text>
      )}
    </g>
  );
}
