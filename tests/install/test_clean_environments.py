"""The install as docs/install.md gives it, into new environments: `make test-install`."""

import shutil
import sys
from importlib.metadata import version

import pytest

from .steps import ROOT, check_dashboard, check_extensions, run

pytestmark = pytest.mark.full_install

# The release that is already in pip's cache, rather than gigabytes of a newer one.
TORCH = f"torch=={version('torch').partition('+')[0]}"


@pytest.fixture(scope="module")
def environment(tmp_path_factory, no_node):
    """Makes virtual environments, and deletes them afterwards because they are large."""
    home = tmp_path_factory.mktemp("environments")

    def create(name, *requirements):
        programs = home / name / "bin"
        run(sys.executable, "-m", "venv", programs.parent, cwd=home)
        install = (programs / "python", "-m", "pip", "install", "--no-compile")
        run(*install, *requirements, cwd=home, path=no_node)
        return programs

    yield create
    shutil.rmtree(home, ignore_errors=True)


@pytest.fixture(scope="module")
def from_wheel(environment, wheel):
    return environment("wheel", TORCH, f"{wheel}[jupyterlab]")


def check(server, kernel, folder, no_node):
    path, jupyter = f"{server}:{no_node}", server / "jupyter"
    check_extensions(jupyter, cwd=folder, path=path)
    check_dashboard(folder / "lab", installed_in=kernel.parent, jupyter=jupyter, env={"PATH": path})


def test_from_the_wheel(from_wheel, tmp_path, no_node):
    check(from_wheel, from_wheel, tmp_path, no_node)


def test_from_a_git_url(environment, tmp_path, no_node):
    programs = environment("git", TORCH, f"git+{ROOT.as_uri()}", "jupyterlab")
    check(programs, programs, tmp_path, no_node)


def test_server_and_kernel_apart(environment, from_wheel, tmp_path, no_node):
    server = environment("server", "jupyterlab", "anywidget", "bqplot")
    register = ("-m", "ipykernel", "install", "--prefix", server.parent)
    run(from_wheel / "python", *register, cwd=tmp_path)
    check(server, from_wheel, tmp_path, no_node)
