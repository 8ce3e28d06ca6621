import { useLayoutEffect, useState } from "preact/hooks";

export interface Size {
  width: number;
  height: number;
}

/**
 * The content size of an element that lives as long as the component. It is zero until the first
 * layout, and keeps its last value while the notebook hides the element.
 */
export function useSize(ref: { readonly current: Element | null }): Size {
  const [size, setSize] = useState<Size>({ width: 0, height: 0 });
  useLayoutEffect(() => {
    const element = ref.current;
    if (!element) return;
    const measure = (): void => {
      const { clientWidth: width, clientHeight: height } = element;
      if (!width && !height) return;
      setSize((old) => (old.width === width && old.height === height ? old : { width, height }));
    };
    measure();
    // Resizing in the observer's own callback would make it report a loop.
    let frame = 0;
    const observer = new ResizeObserver(() => {
      cancelAnimationFrame(frame);
      frame = requestAnimationFrame(measure);
    });
    observer.observe(element);
    return () => {
      cancelAnimationFrame(frame);
      observer.disconnect();
    };
  }, [ref]);
  return size;
}
