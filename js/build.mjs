/** Bundles the front end into `scalewidget/static/`. Runs under Node and under Deno. */
import { mkdir, readdir, readFile, rename, writeFile } from "node:fs/promises";
import { join } from "node:path";
import process from "node:process";
import { fileURLToPath } from "node:url";
import * as esbuild from "esbuild";

const root = fileURLToPath(new URL("..", import.meta.url));
const outdir = join(root, "scalewidget", "static");

/** Readers see the old file or the new one, never half of either. */
async function replace(path, contents) {
  const partial = `${path}.${process.pid}.tmp`;
  await writeFile(partial, contents);
  await rename(partial, path);
}

/** A package's own licence file, else the notice kept for it in `js/licenses/`. */
async function notice(name) {
  const folder = join(root, "node_modules", name);
  const { version, license } = JSON.parse(await readFile(join(folder, "package.json"), "utf8"));
  const own = (await readdir(folder)).find((file) => /^licen[cs]e/i.test(file));
  const kept = join(root, "js", "licenses", `${name.split("/").at(-1)}.txt`);
  const text = await readFile(own ? join(folder, own) : kept, "utf8");
  return `${name} ${version} (${license})\n\n${text.trim()}\n`;
}

const { outputFiles, metafile } = await esbuild.build({
  absWorkingDir: root,
  entryPoints: {
    loader: "js/widget/loader.ts",
    page: "js/page/page.ts",
    app: "js/app.ts",
    "graph-worker": "js/graph/worker.ts",
  },
  outdir,
  bundle: true,
  format: "esm",
  target: "es2022",
  charset: "utf8",
  minify: true,
  metafile: true,
  write: false,
});
await esbuild.stop();

const packages = Object.keys(metafile.inputs).flatMap(
  (input) => input.match(/.*node_modules\/((?:@[^/]+\/)?[^/]+)/)?.[1] ?? [],
);
const notices = await Promise.all([...new Set(packages)].sort().map(notice));

await mkdir(outdir, { recursive: true });
await Promise.all([
  ...outputFiles.map((file) => replace(file.path, file.contents)),
  replace(join(outdir, "THIRD-PARTY-LICENSES.txt"), notices.join(`\n${"-".repeat(80)}\n\n`)),
]);
