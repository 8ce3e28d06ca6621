/** Turns numbered snapshots and increments into a `Run`. */
import { decode, type Update } from "./protocol";
import { apply, EMPTY_RUN, emptied, type Run } from "./run";

export class Receiver {
  run: Run = EMPTY_RUN;
  private seq = 0;
  /** Whether an update has been missed since the last snapshot. */
  private behind = false;
  /** The latest increment, which a late snapshot must not undo. */
  private latest: Update | null = null;

  /** `resync` is called once for each gap, to ask for a snapshot. */
  constructor(private readonly resync: () => void = () => {}) {}

  snapshot(update: Update): void {
    if (update.seq <= this.seq && !this.behind) return;
    this.behind = false;
    this.advance(emptied(this.run), update);
    if (this.latest) this.increment(this.latest);
  }

  increment(update: Update): void {
    if (update.seq <= this.seq) return;
    if (update.seq > this.seq + 1 && !this.behind) {
      this.behind = true;
      this.resync();
    }
    this.latest = update;
    this.advance(this.run, update);
  }

  private advance(from: Run, { seq, frames }: Update): void {
    this.run = frames.map(decode).reduce(apply, from);
    this.seq = seq;
  }
}
