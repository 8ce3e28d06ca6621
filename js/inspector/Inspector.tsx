/** Everything that is known about the selected tensor or module. */
import type { ComponentChildren } from "preact";
import { useMemo } from "preact/hooks";
import { PairMeasures } from "../compare/PairMeasures";
import { FormatFit } from "../findings/FormatFit";
import { countFlags } from "../state/flags";
import { parentOf } from "../state/paths";
import type { Store } from "../state/store";
import { localName, stepName, type TensorNode, type Trace } from "../state/trace";
import { NormsOverTime } from "../training/NormsOverTime";
import { Flags } from "../ui/Flags";
import { formatCount, formatInteger, formatShape } from "../ui/format";
import { IconButton } from "../ui/Icon";
import { Histogram } from "./Histogram";
import { Links } from "./Links";
import { StatsTable } from "./StatsTable";
import { type Subject, subjectNamed } from "./subject";
import "./inspector.css";

export function Inspector({ store }: { store: Store }) {
  const name = store.selected.value ?? "";
  const pair = store.pair.value;
  const trace = pair && !subjectNamed(name, pair.a.structure) ? pair.b : store.trace.value;
  const structure = trace?.structure;
  const subject = useMemo(() => structure && subjectNamed(name, structure), [name, structure]);
  const tensor = structure?.byId.get(name);
  const holder = tensor?.module ?? parentOf(name);
  return (
    <aside class="sw-inspector" aria-label="Inspector">
      <div class="sw-inspector-head">
        <div class="sw-inspector-title">
          {name.startsWith(holder) && holder ? (
            <>
              <button type="button" class="sw-link" onClick={() => store.reveal(holder)}>
                {holder}
              </button>
              <span class="sw-muted">{name[holder.length]}</span>
              <b>{name.slice(holder.length + 1)}</b>
            </>
          ) : (
            <b>{tensor?.kind === "input" ? localName(tensor) : name || "The whole model"}</b>
          )}
        </div>
        <IconButton
          icon="close"
          label="Close the inspector"
          onClick={() => {
            store.selected.value = null;
          }}
        />
        {trace && subject && <Summary {...{ store, trace, subject, name }} />}
      </div>
      <div class="sw-inspector-body">
        {pair && <PairMeasures {...{ store, pair, name }} />}
        {!pair && trace && subject?.shown && (
          <Measures store={store} trace={trace} subject={subject} node={subject.shown} />
        )}
        {!subject && (
          <p class="sw-muted">
            {trace
              ? `Nothing of this name ran in the ${trace.origin === "probe" ? "probe" : `capture of ${stepName(trace)}`}.`
              : "No ops have been captured."}
          </p>
        )}
        <div class="sw-inspector-norms">
          <NormsOverTime store={store} name={name} />
        </div>
        {subject && <Connections store={store} subject={subject} />}
      </div>
    </aside>
  );
}

interface PartProps {
  store: Store;
  trace: Trace;
  subject: Subject;
}

function Summary({ store, trace, subject, name }: PartProps & { name: string }) {
  const { shown, nodes, isModule } = subject;
  const facts =
    shown && !store.pair.value ? [formatShape(trace.shapes[shown.index] ?? []), shown.dtype] : [];
  if (isModule) {
    const size = (node: TensorNode): number =>
      (trace.shapes[node.index] ?? []).reduce((a, b) => a * b, 1);
    const weights = nodes.filter(({ kind }) => kind === "parameter");
    const count = weights.reduce((sum, node) => sum + size(node), 0);
    facts.unshift(trace.structure.modules.get(name) ?? "module");
    facts.push(`${formatInteger(nodes.length)} tensors`);
    if (count) facts.push(`${formatCount(count)} params`);
  } else if (shown) facts.unshift(shown.view ? `${shown.op} (view)` : shown.op);
  return (
    <div class="sw-inspector-facts">
      <span>{facts.join(" · ")}</span>
      <Flags counts={countFlags(nodes, trace, store.limits.value)} />
    </div>
  );
}

function Section({ title, children }: { title: string; children: ComponentChildren }) {
  return (
    <section>
      <div class="sw-inspector-label">{title}</div>
      {children}
    </section>
  );
}

function Measures({ store, trace, subject, node }: PartProps & { node: TensorNode }) {
  const note = trace.notes.get(node.index);
  const of = subject.isModule ? " of the output" : "";
  return (
    <>
      {note && <p class="sw-inspector-note">{note}</p>}
      <Section title={`Magnitudes${of}`}>
        <Histogram trace={trace} node={node} format={store.limits.value} />
      </Section>
      <section>
        <StatsTable store={store} trace={trace} node={node} />
      </section>
      <FormatFit store={store} trace={trace} node={node} />
    </>
  );
}

function Connections({ store, subject }: Omit<PartProps, "trace">) {
  const { shown, isModule, producers, consumers } = subject;
  const lists: [string, readonly TensorNode[]][] = [
    ["Output", isModule && shown ? [shown] : []],
    ["Inputs", producers],
    ["Used by", consumers],
  ];
  return (
    <>
      {shown?.source && (
        <Section title="Source">
          <div class="sw-muted" title={shown.source.file}>
            {shown.source.place}
          </div>
          {shown.source.code && <div class="sw-inspector-code">{shown.source.code}</div>}
        </Section>
      )}
      {lists.map(
        ([title, nodes]) =>
          nodes.length > 0 && (
            <Section key={title} title={title}>
              <Links store={store} nodes={nodes} />
            </Section>
          ),
      )}
    </>
  );
}
