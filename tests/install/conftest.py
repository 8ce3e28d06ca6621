import shutil
import sys

import pytest

from .steps import ROOT, path_without_node, run


@pytest.fixture(scope="package")
def no_node(tmp_path_factory):
    return path_without_node(tmp_path_factory.mktemp("programs") / "bin")


@pytest.fixture(scope="package")
def source(tmp_path_factory):
    """The working tree as a fresh clone would have it: no bundle and no node_modules."""
    folder = tmp_path_factory.mktemp("source")
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in names.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    return folder


@pytest.fixture(scope="package")
def wheel(source, no_node, tmp_path_factory):
    """Built by pip, with no Node."""
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", source, cwd=folder, path=no_node)
    return next(folder.glob("*.whl"))
