import type { Metric } from "./protocol";

export const METRIC_LABELS: Readonly<Record<Metric, string>> = {
  mean_abs: "mean |x|",
  rms: "RMS",
  std: "std",
  abs_mean: "|mean|",
  abs_max: "max |x|",
  abs_min: "min |x|",
  numel: "elements",
};
