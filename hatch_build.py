"""Builds the JavaScript bundle into wheels, source archives and editable installs.

The build runs in a scratch copy, so a wheel never carries a stale bundle and the checkout's
`node_modules` is left alone. It uses Node where there is one. Elsewhere it asks the installer for
the `deno` package, which runs the same script. A source archive carries the bundle, and a wheel
built from one needs neither.
"""

import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

STATIC = "scalewidget/static"
SCRIPT = "js/build.mjs"
OLDEST_NODE = 18


class BundleHook(BuildHookInterface):
    def dependencies(self) -> list[str]:
        return [] if self._is_prebuilt() or _has_node() else ["deno>=2.9,<3"]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        bundle = Path(self.root, STATIC)
        if not self._is_prebuilt():
            self._scratch = tempfile.TemporaryDirectory(prefix="scalewidget-build-")
            built = _build(Path(self.root), Path(self._scratch.name))
            if version == "editable":
                shutil.copytree(built, bundle, dirs_exist_ok=True)
            else:
                bundle = built
        if version != "editable":
            build_data["force_include"][str(bundle)] = STATIC

    def _is_prebuilt(self) -> bool:
        return Path(self.root, "PKG-INFO").is_file() and Path(self.root, STATIC).is_dir()


def _has_node() -> bool:
    if not (shutil.which("node") and shutil.which("npm")):
        return False
    version = subprocess.run(["node", "--version"], capture_output=True, text=True).stdout
    major = re.match(r"v(\d+)", version)
    return major is not None and int(major[1]) >= OLDEST_NODE


def _build(root: Path, scratch: Path) -> Path:
    shutil.copytree(root / "js", scratch / "js")
    for name in ("package.json", "package-lock.json", "tsconfig.json"):
        shutil.copy(root / name, scratch)
    if _has_node():
        _run(scratch, "npm", "ci", "--omit=dev", "--ignore-scripts", "--no-audit", "--no-fund")
        _run(scratch, "node", SCRIPT)
    else:
        _drop_development_packages(scratch)
        # Hoisted, as npm lays packages out: the script reads their licences from there.
        _run(
            scratch, "deno", "install", "--node-modules-dir=manual", "--node-modules-linker=hoisted"
        )
        _run(scratch, "deno", "run", "--allow-all", SCRIPT)
    return scratch / STATIC


def _drop_development_packages(folder: Path) -> None:
    """Deno installs everything in the lock file, the linter and the test runner too."""
    files = (folder / "package.json", folder / "package-lock.json")
    package, lock = (json.loads(file.read_bytes()) for file in files)
    del package["devDependencies"], lock["packages"][""]["devDependencies"]
    lock["packages"] = {path: p for path, p in lock["packages"].items() if not p.get("dev")}
    for file, contents in zip(files, (package, lock), strict=True):
        file.write_text(json.dumps(contents))


def _run(folder: Path, program: str, *arguments: str) -> None:
    found = shutil.which(program)
    if found is None:  # only without build isolation, where nobody installs `dependencies()`
        raise RuntimeError(
            f"Building scalewidget needs Node {OLDEST_NODE} or later, or `pip install deno`."
        )
    # Unlike pip and npm, Deno ignores the system's certificates unless told to use them.
    defaults = {"DENO_TLS_CA_STORE": "mozilla,system", "DENO_NO_UPDATE_CHECK": "1"}
    if subprocess.run([found, *arguments], cwd=folder, env={**defaults, **os.environ}).returncode:
        raise RuntimeError(
            f"`{program} {arguments[0]}` failed while building scalewidget's JavaScript (see "
            "above). If a download failed: a source install must reach the npm registry."
        )
