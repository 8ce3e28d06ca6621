/** Line icons on a 16-unit grid, drawn in the colour of the text. */
const PATHS = {
  left: "M10 4 6 8l4 4",
  right: "M6 4l4 4-4 4",
  close: "M4 4l8 8M12 4l-8 8",
  plus: "M3.5 8h9M8 3.5v9",
  minus: "M3.5 8h9",
  fit: "M2 4v8M14 4v8M4.5 8h7M6.5 6l-2 2 2 2M9.5 6l2 2-2 2",
  search: "M11 7a4 4 0 1 1-8 0 4 4 0 0 1 8 0ZM10 10l3.5 3.5",
  pin: "M5.5 2.5h5M6.5 2.5v4L4 9.5h8l-2.5-3v-4M8 9.5V14",
  info: "M14 8A6 6 0 1 1 2 8a6 6 0 0 1 12 0ZM8 7.5V11M8 5v.2",
  help: "M14 8A6 6 0 1 1 2 8a6 6 0 0 1 12 0ZM6.3 6.5A1.7 1.7 0 1 1 8 8.2v.6M8 11v.2",
  fold: "M5 2.5l3 3 3-3M5 13.5l3-3 3 3M3 8h10",
  unfold: "M5 5l3-3 3 3M5 11l3 3 3-3M3 8h10",
  unfoldAll: "M5 3.5l3-2.5 3 2.5M5 6.5 8 4l3 2.5M5 9.5 8 12l3-2.5M5 12.5 8 15l3-2.5",
};

export type IconName = keyof typeof PATHS;

export function Icon({ name }: { name: IconName }) {
  return (
    <svg class="sw-icon" viewBox="0 0 16 16" aria-hidden="true">
      <path d={PATHS[name]} />
    </svg>
  );
}

interface IconButtonProps {
  icon: IconName;
  label: string;
  onClick: () => void;
  disabled?: boolean;
  pressed?: boolean;
}

export function IconButton({ icon, label, onClick, disabled, pressed }: IconButtonProps) {
  return (
    <button
      type="button"
      class="sw-button sw-icon-button"
      title={label}
      aria-label={label}
      aria-pressed={pressed}
      disabled={disabled}
      onClick={onClick}
    >
      <Icon name={icon} />
    </button>
  );
}
