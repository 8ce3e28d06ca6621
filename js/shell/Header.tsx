/** What is being tracked, how far it has come, and what could not be measured. */
import { useEffect, useState } from "preact/hooks";
import type { Side } from "../compare/align";
import { Tag } from "../compare/Tag";
import { MARK_INF, MARK_NEGATIVE, type StatusFrame } from "../state/protocol";
import type { Run } from "../state/run";
import { isOfTensor } from "../state/shownStep";
import type { Store } from "../state/store";
import { formatCount, formatInteger, formatNumber, formatShare } from "../ui/format";
import { Icon } from "../ui/Icon";
import { livenessOf } from "./liveness";
import { noticesOf } from "./notices";

/** The latest loss, with its step: that is not the run's latest if a later step had none. */
function latestLoss(run: Run): { value: number; step: number } | null {
  const row = run.model.get("loss")?.rows.at(-1);
  if (!row) return null;
  const marks = row.marks[0] ?? 0;
  const infinity = marks & MARK_NEGATIVE ? -Infinity : Infinity;
  return { value: marks & MARK_INF ? infinity : (row.low[0] ?? Number.NaN), step: row.last };
}

export function Header({ store }: { store: Store }) {
  const run = store.run.value;
  if (!run.other) return <RunLine store={store} run={run} />;
  return (
    <>
      <RunLine store={store} run={run} side="a" />
      <RunLine store={store} run={run.other} side="b" />
    </>
  );
}

function RunLine({ store, run, side }: { store: Store; run: Run; side?: Side }) {
  if (!run.status) {
    return (
      <header class="sw-header">
        <strong class="sw-model">scalewidget</strong>
      </header>
    );
  }
  const { model, step, overhead, interval } = run.status;
  const loss = latestLoss(run);
  const probed = run.traces[0]?.origin === "probe";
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
        {step !== null &&
          !isOfTensor(run.traces[0]) &&
          (step === 0 && probed ? (
            <span>no training yet </span>
          ) : (
            <span>
              trained to step <b>{step}</b>{" "}
            </span>
          ))}
        {loss && (
          <span data-bad={!Number.isFinite(loss.value)}>
            loss <b>{formatNumber(loss.value, 4)}</b>{" "}
            {loss.step === 0 && probed
              ? "in the probe "
              : loss.step !== step && `at step ${loss.step} `}
          </span>
        )}
        {overhead !== null && (
          <span title={`The tracker's own time, as a share of step time.${captures}`}>
            overhead <b>{formatShare(overhead)}</b>{" "}
          </span>
        )}
        <State store={store} status={run.status} />
      </span>
    </header>
  );
}

function State({ store, status }: { store: Store; status: StatusFrame }) {
  const [, tick] = useState(0);
  useEffect(() => {
    const timer = setInterval(() => tick(Date.now()), 1000);
    return () => clearInterval(timer);
  }, []);
  const now = Date.now() / 1000 - store.clockLead;
  const { text, tone, means } = livenessOf(status, store.kernel.value, now);
  return (
    <span class="sw-state" data-state={status.state} data-tone={tone} title={means}>
      {text}
    </span>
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
