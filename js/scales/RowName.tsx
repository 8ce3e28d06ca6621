/** A row's name, and after it a shape or what the row's bars are of. */
import { aliasesOf, localName, type TensorNode, type Trace } from "../state/trace";
import type { Branch, Item } from "../state/tree";
import { formatInteger, formatShape } from "../ui/format";
import { subjectOf, type Viewpoint } from "./reading";
import { labelOf } from "./rows";

interface NameProps {
  item: Item;
  trace: Trace;
  open: boolean;
  closed: Viewpoint["closed"];
  /** The tree shows a name within its module. A flat list shows the id, on one line or on two. */
  form: "local" | "id" | "wrapped";
}

export function RowName({ item, trace, open, closed, form }: NameProps) {
  const node = item.type === "tensor" ? item.node : null;
  const line = (
    <>
      <span class="sw-row-label" data-view={node?.view || undefined}>
        <bdi>{node && form === "id" ? node.id : labelOf(item)}</bdi>
      </span>{" "}
      <span class="sw-row-detail">
        {item.type === "tensor"
          ? tensorDetail(item.node, trace)
          : branchDetail(item, trace, open ? "" : partShown(item, trace, closed))}
      </span>
    </>
  );
  if (form !== "wrapped" || !node?.module) return line;
  return (
    <span class="sw-row-lines">
      <span class="sw-row-label">
        <bdi>{node.module}</bdi>
      </span>{" "}
      <span>{line}</span>
    </span>
  );
}

function tensorDetail(node: TensorNode, { structure, notes, shapes }: Trace): string {
  const tied = node.kind === "parameter" && aliasesOf(structure, node.id).length > 0;
  const role = node.kind === "input" && localName(node) !== node.op ? `${node.op} ` : "";
  return notes.get(node.index) ?? (tied ? "tied " : role) + formatShape(shapes[node.index] ?? []);
}

/** Which of a closed row's tensors its bars are of, with the word that joins that to a class. */
function partShown(branch: Branch, trace: Trace, closed: Viewpoint["closed"]): string {
  if (closed !== "output") return `${closed} in`;
  const node = subjectOf(branch, trace);
  if (!node) return "range in";
  if (node.kind !== "activation") return `${localName(node)} of`;
  if (!trace.structure.outputs.has(branch.path)) return "last op in";
  return branch.visits > 1 && !branch.visit ? "last output of" : "output of";
}

function branchDetail({ visit, visits, path }: Branch, trace: Trace, part: string): string {
  const times = visit ? `${visit} of ${visits}` : `×${formatInteger(visits)}`;
  const kind = trace.structure.modules.get(path);
  const what = kind ? `${part} ${kind}`.trim() : part.replace(/ (of|in)$/, "");
  return [visits > 1 && times, what].filter(Boolean).join(" · ");
}
