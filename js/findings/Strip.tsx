/** The findings, worst first. One shows until the list is opened. */
import { useState } from "preact/hooks";
import type { Finding } from "../state/protocol";
import type { Store } from "../state/store";
import { formatInteger } from "../ui/format";
import { Sign } from "./Badge";
import { findingsOf } from "./state";
import "./findings.css";

export function Strip({ store }: { store: Store }) {
  const [open, setOpen] = useState(false);
  const state = findingsOf(store);
  const [all, active] = [state.all.value, state.active.value];
  if (!all.length) return null;
  return (
    <section class="sw-findings" aria-label="Findings" aria-live="polite">
      <ul>
        {(open ? all : all.slice(0, 1)).map((finding, i) => (
          <li key={i} data-severity={finding.severity}>
            <button
              type="button"
              class="sw-finding"
              title="Show where this happened"
              aria-current={finding === active}
              onClick={() => state.jump(finding)}
            >
              <Sign severity={finding.severity} />
              <Text finding={finding} />
            </button>
            {i === 0 && all.length > 1 && (
              <button
                type="button"
                class="sw-link"
                aria-expanded={open}
                onClick={() => setOpen(!open)}
              >
                {open ? "fewer" : `${all.length - 1} more`}
              </button>
            )}
          </li>
        ))}
      </ul>
    </section>
  );
}

function Text({ finding: { kind, step, rank, message, module } }: { finding: Finding }) {
  const when = [
    step !== null && (step ? `at step ${formatInteger(step)}` : "in the probe"),
    rank !== null && `on rank ${rank}`,
  ];
  const title = kind === "non_finite" ? "NaN or inf" : kind.replaceAll("_", " ");
  return (
    <span>
      <span class="sw-finding-title">{[title, ...when].filter(Boolean).join(" ")}</span>{" "}
      {message.split("`").map((part, i) => {
        if (i % 2) return <code key={i}>{part}</code>;
        const at = module && !i && module.includes(".") ? part.indexOf(module) : -1;
        if (!module || at < 0) return part;
        return [part.slice(0, at), <b key={i}>{module}</b>, part.slice(at + module.length)];
      })}
    </span>
  );
}
