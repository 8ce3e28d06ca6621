import { type Chip, DIRECTION_NAMES } from "./chips";

/** `inFull` writes "forward" for "fwd". */
export function Flags({ chips, inFull }: { chips: readonly Chip[]; inFull?: boolean }) {
  return (
    <>
      {chips.map(({ direction, run, lead, text, count, tone, title }, i) => (
        <span key={i} class="sw-chip" data-tone={tone} data-direction={direction} title={title}>
          {run && `${run} `}
          {lead && (
            <span class={`sw-${direction}`}>{inFull ? DIRECTION_NAMES[direction] : lead} </span>
          )}
          {count ? `${text} ${count}` : text}
        </span>
      ))}
    </>
  );
}
