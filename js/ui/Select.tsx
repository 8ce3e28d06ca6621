interface SelectProps<T extends string> {
  /** Its accessible name. */
  label: string;
  /** Words shown in front of the menu. Every menu whose choices don't name it needs them. */
  caption?: string;
  value: T;
  /** The text of each choice, by value. */
  options: Readonly<Record<T, string>>;
  onChange: (value: T) => void;
}

export function Select<T extends string>(props: SelectProps<T>) {
  const { label, caption, value, options, onChange } = props;
  const menu = (
    <select
      class="sw-select"
      title={label}
      aria-label={label}
      value={value}
      onChange={(event) => onChange(event.currentTarget.value as T)}
    >
      {Object.entries<string>(options).map(([choice, text]) => (
        <option key={choice} value={choice}>
          {text}
        </option>
      ))}
    </select>
  );
  if (!caption) return menu;
  return (
    <span class="sw-field">
      <span aria-hidden="true">{caption}</span>
      {menu}
    </span>
  );
}
