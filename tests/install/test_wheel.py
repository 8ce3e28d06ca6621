"""The quick checks: real builds, but the dependencies are this environment's."""

import sys
import zipfile
from pathlib import Path

from .steps import check_dashboard, check_extensions, run


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_wheel_holds_the_package_its_bundle_and_the_licences(wheel, source):
    files = contents(wheel)
    sources = (path for path in (source / "scalewidget").rglob("*") if path.is_file())
    assert {path.relative_to(source).as_posix() for path in sources} < set(files)
    assert all(name.startswith("scalewidget") for name in files)
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in files)
    notices = files["scalewidget/static/THIRD-PARTY-LICENSES.txt"].decode()
    for bundled in ("preact", "uplot", "Graphviz", "Eclipse Public License"):
        assert bundled in notices
    assert not (source / "scalewidget" / "static").exists()


def test_source_archive_built_with_node_gives_the_same_wheel(wheel, source, no_node, tmp_path):
    build = (sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path)
    run(*build, "--sdist", source, cwd=tmp_path)
    run("tar", "xf", next(tmp_path.glob("*.tar.gz")), "--strip-components=1", cwd=tmp_path)
    run(*build, "--wheel", cwd=tmp_path, path=no_node)  # with neither Node nor Deno
    built, expected = contents(next(tmp_path.glob("*.whl"))), contents(wheel)
    assert built.keys() == expected.keys()
    assert [name for name in built if built[name] != expected[name]] == []


def test_installed_wheel_draws_without_node(wheel, no_node, tmp_path):
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, wheel, cwd=tmp_path)
    programs = Path(sys.executable).parent
    path = f"{programs}:{no_node}"
    check_extensions(programs / "jupyter", cwd=tmp_path, path=path)
    env = {"PATH": path, "PYTHONPATH": str(site)}
    check_dashboard(tmp_path / "lab", installed_in=site, env=env)
