/** One tensor's statistics, as in `scalewidget/data/stats.py`. NaN means undefined. */
export interface Stats {
  numel: number;
  zeros: number;
  nans: number;
  infs: number;
  mean: number;
  mean_abs: number;
  abs_mean: number;
  std: number;
  rms: number;
  min: number;
  max: number;
  abs_min: number;
  abs_min_nonzero: number;
  abs_max: number;
  /** `expCounts[i]` counts the magnitudes in [2^e, 2^(e+1)), for e = `expLow + i`. */
  expLow: number;
  expCounts: Float64Array;
}

export const STATS_WIDTH = 11;

/** Reads one row of a trace frame's `stats`. */
export function readStats(row: Float64Array, expCounts: Float64Array): Stats {
  const at = (field: number): number => row[field] ?? Number.NaN;
  const [numel, zeros, nans, infs] = [at(0), at(1), at(2), at(3)];
  const [mean, spread, min, max] = [at(4), at(6), at(7), at(8)];
  const finite = numel - nans - infs;
  return {
    numel,
    zeros,
    nans,
    infs,
    mean,
    mean_abs: at(5),
    abs_mean: Math.abs(mean),
    std: finite > 1 ? spread * Math.sqrt(finite / (finite - 1)) : Number.NaN,
    rms: Math.hypot(mean, spread),
    min,
    max,
    abs_min: zeros ? 0 : at(9),
    abs_min_nonzero: at(9),
    abs_max: Math.max(Math.abs(min), Math.abs(max)),
    expLow: at(10),
    expCounts,
  };
}
