import { FLAGS, type Flag } from "../state/flags";
import { formatCount } from "./format";

/** Chips for the flags of one tensor, or for those inside a module, with their counts. */
export function Flags({ counts }: { counts: readonly [Flag, number][] }) {
  return (
    <>
      {counts.map(([flag, count]) => {
        const { text, tone, means } = FLAGS[flag];
        const several = count > 1 && tone !== "plain";
        const title = several ? `${count} tensors inside: ${means}` : means;
        return (
          <span key={flag} class="sw-chip" data-tone={tone} title={title}>
            {several ? `${text} ×${formatCount(count)}` : text}
          </span>
        );
      })}
    </>
  );
}
