/** A vertex or a closed box, filled with the colour of its value. */
import type { Direction } from "../state/protocol";
import { type ColourScale, paintOf } from "./colour";
import {
  CARD_HEIGHT,
  countOf,
  INSET,
  type looksOf,
  NOTE_HEIGHT,
  PILL_HEIGHT,
  STRIP_HEIGHT,
  stackOf,
} from "./labels";
import { type CardReading, type Reading, readingText, worstOf } from "./readings";
import type { Item } from "./tree";

export type Looks = ReturnType<typeof looksOf>;

/** Parameters are pills, inputs point in, outputs are notched, and the rest are boxes. */
export function outlineOf(looks: Looks, width: number, height: number): string {
  const [half, tip] = [height / 2, height / 4];
  if (looks === "input") return `M0 0H${width - tip}l${tip} ${half}l${-tip} ${half}H0Z`;
  if (looks === "output") return `M${tip} 0H${width}V${height}H${tip}L0 ${half}Z`;
  const r = looks === "parameter" ? half : looks === "op" ? 2 : 7;
  const arc = (dx: number, dy: number) => `a${r} ${r} 0 0 1 ${dx * r} ${dy * r}`;
  return `M${r} 0H${width - r}${arc(1, 1)}V${height - r}${arc(-1, 1)}H${r}${arc(-1, -1)}V${r}${arc(1, -1)}Z`;
}

function styleOf(scale: ColourScale, { status, value }: Reading) {
  if (status !== "value") return undefined;
  const { fill, ink } = paintOf(scale, value);
  return { "--sw-fill": fill, "--sw-ink": ink };
}

interface CardProps {
  item: Item;
  title: string;
  looks: Looks;
  width: number;
  reading: CardReading;
  notes: readonly string[];
  scale: ColourScale;
  direction: Direction;
}

export function Card({ item, title, looks, width, reading, notes, scale, direction }: CardProps) {
  const pill = looks === "parameter";
  const height = pill ? PILL_HEIGHT : CARD_HEIGHT + (looks === "repeat" ? STRIP_HEIGHT : 0);
  const outline = outlineOf(looks, width, height);
  const left = INSET + (looks === "output" ? 6 : 0);
  return (
    <g class="sw-graph-card" data-status={reading.status} style={styleOf(scale, reading)}>
      {looks === "repeat" &&
        [stackOf(item), stackOf(item) / 2].map((by) => (
          <path key={by} class="sw-graph-sheet" d={outline} transform={`translate(${by} ${-by})`} />
        ))}
      <path class="sw-graph-halo" d={outline} />
      <path class="sw-graph-face" d={outline} />
      <text class="sw-graph-title" x={left} y={15}>
        {title}
      </text>
      <text
        class="sw-graph-value"
        {...(pill ? { x: width - INSET, y: 15, "text-anchor": "end" } : { x: left, y: 29 })}
      >
        {readingText(reading)}
      </text>
      {(looks === "module" || looks === "range") && (
        <path class="sw-graph-plus" d={`M${width - 14} 25.5h7m-3.5 -3.5v7`} />
      )}
      {looks === "repeat" && reading.members && (
        <>
          <text class="sw-graph-count" x={width - INSET} y={15} text-anchor="end">
            {countOf(item)}
          </text>
          <Strip readings={reading.members} {...{ width, scale, direction }} />
        </>
      )}
      {notes.map((note, line) => (
        <text key={line} class="sw-graph-note" x={1} y={height + (line + 1) * NOTE_HEIGHT - 1}>
          {note}
        </text>
      ))}
    </g>
  );
}

const MOST_CELLS = 32;

type StripProps = Pick<CardProps, "width" | "scale" | "direction"> & { readings: Reading[] };

/** A repeat's members from first to last, so that a gradient can be seen fading along them. */
function Strip({ readings, width, scale, direction }: StripProps) {
  const count = Math.min(readings.length, MOST_CELLS);
  const step = (width - 2 * INSET) / count;
  const cells = Array.from({ length: count }, (_, cell) => {
    const [start, end] = [cell, cell + 1].map((i) => Math.floor((i * readings.length) / count));
    const part = readings.slice(start, end);
    const reading = part[worstOf(part, direction)] as Reading;
    return (
      <rect
        key={cell}
        class="sw-graph-cell"
        data-status={reading.status}
        style={styleOf(scale, reading)}
        {...{ x: INSET + cell * step, y: CARD_HEIGHT - 2, width: step, height: 6 }}
      />
    );
  });
  return <g stroke-width={count > 16 ? 0.2 : 0.6}>{cells}</g>;
}
