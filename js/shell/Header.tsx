/** What is being tracked, how far it has come, and what could not be measured. */
import { useState } from "preact/hooks";
import type { Side } from "../compare/align";
import { Tag } from "../compare/Tag";
import { MARK_INF, type StatusFrame } from "../state/protocol";
import type { Run } from "../state/run";
import type { Store } from "../state/store";
import { formatCount, formatInteger, formatNumber, formatShare } from "../ui/format";
import { Icon } from "../ui/Icon";
import { noticesOf, REPLACED } from "./notices";

const STATES: Record<StatusFrame["state"], string> = {
  tracking: "Following the model as it runs.",
  detached: "Tracking has stopped. This is the run as it was left.",
  replaced: REPLACED,
  failed: "Tracking stopped after an error of its own. Training was not affected.",
  stored: "A run loaded from disk.",
  following: "A run on disk, read again as it grows.",
};

function latestLoss(run: Run): number | null {
  const row = run.model.get("loss")?.rows.at(-1);
  if (!row) return null;
  return row.marks[0] === MARK_INF ? Number.POSITIVE_INFINITY : (row.low[0] ?? null);
}

export function Header({ store }: { store: Store }) {
  const run = store.run.value;
  if (!run.other) return <RunLine run={run} />;
  return (
    <>
      <RunLine run={run} side="a" />
      <RunLine run={run.other} side="b" />
    </>
  );
}

function RunLine({ run, side }: { run: Run; side?: Side }) {
  if (!run.status) {
    return (
      <header class="sw-header">
        <strong class="sw-model">scalewidget</strong>
      </header>
    );
  }
  const { model, state, step, overhead, interval } = run.status;
  const loss = latestLoss(run);
  const trainable = model.trainable < model.parameters;
  const facts = [
    model.parameters > 0 && `${formatCount(model.parameters)} params`,
    trainable && `${formatCount(model.trainable)} trainable`,
    model.dtypes.join(", "),
    model.devices.join(", "),
  ];
  const captures = interval ? ` All ops are captured every ${formatInteger(interval)} steps.` : "";
  return (
    <header class="sw-header">
      {side && <Tag side={side} />}
      <strong class="sw-model" title={model.name}>
        {model.name || "scalewidget"}
      </strong>
      <span class="sw-facts" title={`${formatInteger(model.parameters)} parameters`}>
        {facts.filter(Boolean).join(" · ")}
      </span>
      <span class="sw-progress">
        {step !== null && (
          <span>
            step <b>{step}</b>{" "}
          </span>
        )}
        {loss !== null && (
          <span data-bad={!Number.isFinite(loss)}>
            loss <b>{formatNumber(loss, 4)}</b>{" "}
          </span>
        )}
        {overhead !== null && (
          <span title={`The tracker's own time, as a share of step time.${captures}`}>
            overhead <b>{formatShare(overhead)}</b>{" "}
          </span>
        )}
        <span class="sw-state" data-state={state} title={STATES[state]}>
          {state}
        </span>
      </span>
    </header>
  );
}

export function Notices({ store }: { store: Store }) {
  const [all, setAll] = useState(false);
  const run = store.run.value;
  const own = noticesOf(run, store.trace.value);
  const others = run.other && noticesOf(run.other, store.pair.value?.b);
  const notices = [...new Set([...own, ...(others ?? [])])].map((text) => {
    if (!others || own.includes(text) === others.includes(text)) return text;
    return `${own.includes(text) ? "A" : "B"}: ${text}`;
  });
  if (!notices.length) return null;
  return (
    <div class="sw-notices" role="status">
      <Icon name="info" />
      <div>
        {(all ? notices : notices.slice(0, 1)).map((text) => (
          <div key={text}>{text}</div>
        ))}
      </div>
      {notices.length > 1 && (
        <button type="button" class="sw-link" aria-expanded={all} onClick={() => setAll(!all)}>
          {all ? "fewer" : `${notices.length - 1} more`}
        </button>
      )}
    </div>
  );
}
