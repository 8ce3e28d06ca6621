/** The Graph view's "How to read this" page. Its figure is an example, drawn with the real cards. */
import type { Store } from "../state/store";
import { Callout, Guide } from "../ui/Guide";
import { Card, type Looks } from "./Card";
import { colourScale } from "./colour";
import type { Relation } from "./marks";
import type { CardReading } from "./readings";
import { newItem } from "./tree";

const [WIDTH, HEIGHT] = [520, 150];

const reading = (value: number, text: string) => ({ status: "value" as const, value, text });

const BLOCKS = [2e-6, 3e-5, 4e-4, 3e-3].map((value, i) => ({ title: `h.${i}`, items: [], value }));
const STACK: CardReading = {
  ...reading(2e-6, "2e-6"),
  worst: BLOCKS[0],
  why: "is smallest:",
  members: BLOCKS.map(({ value }) => reading(value, "")),
};

const CARDS: [title: string, looks: Looks, x: number, y: number, width: number, CardReading][] = [
  ["embed", "module", 14, 30, 76, reading(1e-6, "1e-6")],
  ["Block", "repeat", 124, 30, 140, STACK],
  ["linear", "op", 310, 30, 62, reading(0.02, "0.02")],
  ["weight", "parameter", 168, 106, 102, reading(0.004, "0.004")],
  ["backward starts", "output", 376, 98, 134, reading(1, "1")],
];

const WIRES: [path: string, end: string, Relation, kind?: string][] = [
  ["M90 48H118", "M124 48", "before"],
  ["M270 48H304", "M310 48", "before"],
  ["M270 117C300 117 278 48 304 48", "M310 48", "before", "weight"],
  ["M372 48H392q8 0 8 8V72q0 8-8 8H356q-8 0-8 8V108q0 8 8 8H378", "M384 116", "after"],
];

function Example({ store }: { store: Store }) {
  const scale = { ...colourScale([], "bwd", "mean_abs", store.theme.value), low: -6, high: 0 };
  return (
    <svg class="sw-graph-example" viewBox={`0 0 ${WIDTH} ${HEIGHT}`}>
      <title>An example graph, with the op named linear selected</title>
      {WIRES.map(([path, end, relation, kind]) => (
        <g key={path} class="sw-graph-wires" data-relation={relation}>
          <g data-kind={kind}>
            <path class="sw-graph-wire" d={path} />
            <path class="sw-graph-arrow" d={`${end}l-6 -3v6Z`} />
          </g>
        </g>
      ))}
      {CARDS.map(([title, looks, x, y, width, read]) => {
        const stack = looks === "repeat";
        const item = newItem({
          key: title,
          kind: stack ? "repeat" : "vertex",
          title,
          path: "",
          members: stack ? BLOCKS : [],
        });
        const relation = looks === "op" ? "selected" : undefined;
        return (
          <g key={title} data-relation={relation} transform={`translate(${x} ${y})`}>
            <Card
              {...{ item, title, looks, width, scale }}
              reading={read}
              notes={[]}
              direction="bwd"
            />
          </g>
        );
      })}
    </svg>
  );
}

export function GraphGuide({ store }: { store: Store }) {
  const figure = (
    <>
      <Example store={store} />
      <Callout n={1} at={[65.5, 11]} />
      <Callout n={2} at={[10, 11]} />
      <Callout n={3} at={[37, 8]} />
      <Callout n={4} at={[29.5, 78]} />
      <Callout n={5} at={[80, 42]} />
      <Callout n={6} at={[92, 58]} />
    </>
  );
  return (
    <Guide
      summary="This view is the autograd graph of one step. Data flows along the arrows, from left to right and on to the next line. Gradients flow back the other way."
      figure={figure}
      notes={[
        "An op. Its number and colour are the size of the gradient of its result, by the chosen metric. The stronger the colour, the larger.",
        "A closed module, with the number for what it returned. Click it to open it.",
        "A stack of equal blocks. The strip has each block's colour, first to last. The number is that of the block that has drifted furthest, or of the first with a NaN, an inf or 0.",
        "A weight. It joins by a thin wire. A dashed wire or box gets no gradient.",
        "Wires take colour when you select something: violet ones feed it, and teal ones are fed by it. The rest fade.",
        "The tensor that backward() was called on, usually the loss. Its own gradient is 1.",
      ]}
      healthy={[
        "From block to block, the colour stays alike or changes slowly. The stack above, which loses a factor of a thousand, has a vanishing gradient.",
        "No box is magenta (NaN or inf) or has an amber outline (exactly 0).",
        "Only inputs, and the weights that you froze, are dashed.",
      ]}
      tryFirst={[
        "Start at “backward starts” and go against the arrows, until the colour jumps or fades. Open that box.",
        "If a weight is not learning, search for it, select it, and follow the teal wires. A red bar is where detach or no_grad cuts it off.",
        "Click the corner of an open box to see that module alone. The path above the graph leads back.",
      ]}
    />
  );
}
