/** An element id that no other view on the page has. Preact's `useId` repeats in each root. */
export function uniqueId(): string {
  return `sw-${Math.random().toString(36).slice(2)}`;
}
