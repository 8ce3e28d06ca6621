/** Both runs' lines on one chart. B's are dashed, so colour is not needed to tell them apart. */
import type { Run } from "../state/run";
import type { ChartSpec, Group, Line } from "../training/catalog";

/** Indices for `lineColor`, which `compare.css` repeats for the runs' tags. */
const COLORS = { A: 2, B: 3 };

function zip<T>(ofA: T[], ofB: T[], key: (item: T) => string): [T | undefined, T | undefined][] {
  const find = (items: T[], name: string) => items.find((item) => key(item) === name);
  return [...new Set([...ofA, ...ofB].map(key))].map((name) => [find(ofA, name), find(ofB, name)]);
}

function joinCharts(ofA: ChartSpec[], ofB: ChartSpec[]): ChartSpec[] {
  return zip(ofA, ofB, ({ key }) => key).map(([a, b]) => {
    // A run that lacks the selected layer offers a module around it, which is not the same thing.
    const depth = (spec?: ChartSpec): number => spec?.lines[0]?.name.length ?? -1;
    const spec = (depth(b) > depth(a) ? b : a) as ChartSpec;
    const several = [a, b].some((one) => one?.lines.some(({ label }) => label !== one.title));
    const lines = (one: ChartSpec | undefined, run: "A" | "B"): Line[] =>
      (one && depth(one) === depth(spec) ? one.lines : []).map((line, i) => ({
        ...line,
        label: several && line.label !== spec.title ? `${run} ${line.label}` : run,
        color: several && (i || spec.key !== "grad_norm") ? line.color : COLORS[run],
        dashed: run === "B",
      }));
    return { ...spec, lines: [...lines(a, "A"), ...lines(b, "B")] };
  });
}

/** The charts of a run, joined with those of the run that it is compared with, if any. */
export function chartsOfBoth(run: Run, charts: (run: Run) => ChartSpec[]): ChartSpec[] {
  return run.other ? joinCharts(charts(run), charts(run.other)) : charts(run);
}

export function groupsOfBoth(run: Run, groups: (run: Run) => Group[]): Group[] {
  if (!run.other) return groups(run);
  return zip(groups(run), groups(run.other), ({ name }) => name).map(([a, b]) => ({
    name: (a ?? b)?.name ?? "",
    charts: joinCharts(a?.charts ?? [], b?.charts ?? []),
  }));
}
