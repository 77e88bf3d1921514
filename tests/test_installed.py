"""The main job from an installed package, outside the checkout; and the demo. The dependencies are this venv's."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.support.needs import require_program
from tests.support.trees import make_tree

PACKAGED = ["mldpfs", "loaders", "pyproject.toml", "LICENSE", "README.md"]
FILES = {f"{label}/{number}.txt": f"{label} {number}".encode() for label in ("cat", "dog") for number in range(5)}
STREAM = """
import importlib.resources, sys
import mldpfs
assert not {"torch", "tensorflow"} & set(sys.modules)
from mldpfs.loaders.torch import StreamingDataset
for module in [module for name, module in sys.modules.items() if name.startswith("mldpfs")]:
    assert module.__file__.startswith(sys.prefix), module
assert (importlib.resources.files("mldpfs") / "py.typed").is_file()
print(*sorted(path for batch in StreamingDataset("pets@1", batch_size=4, shuffle=True) for path in batch["path"]))
"""


def output(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory, pytestconfig):
    """A repository of the working tree's sources, so that no build touches the checkout."""
    require_program("git")
    directory = tmp_path_factory.mktemp("clone")
    for path in filter(os.path.exists, (pytestconfig.rootpath / name for name in [*PACKAGED, ".gitignore"])):
        (shutil.copytree if path.is_dir() else shutil.copy)(path, directory / path.name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Sources"]):
        output("git", *command, cwd=directory)
    return directory


@pytest.fixture(scope="module", params=["wheel", "git"])
def programs(request, clone, tmp_path_factory):
    """The `bin` of a new virtual environment with mldpfs installed."""
    home = tmp_path_factory.mktemp(request.param)
    venv.create(home / "venv", symlinks=True)
    packages = next(home.glob("venv/lib/python*/site-packages"))
    # A directory named in a .pth file has its own .pth files ignored, so the editable install stays out.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    pip = [home / "venv/bin/python", "-m", "pip", "--disable-pip-version-check"]
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
    package = f"git+file://{clone}"
    if request.param == "wheel":
        output(*pip, "wheel", *offline, clone, cwd=home)
        package = next(home.glob("mldpfs-*.whl"))
    output(*pip, "install", *offline, "--ignore-installed", "--no-compile", package, cwd=home)
    return home / "venv/bin"


@pytest.fixture
def published(programs, tmp_path):
    make_tree(tmp_path / "source", FILES)
    ref = output(programs / "mldpfs", "import", "source", "pets", "--pattern", "{label}/*", cwd=tmp_path)
    assert ref.endswith("/pets@1.0.0\n")
    return ref.strip()


def test_it_publishes_and_streams(programs, published, tmp_path):
    assert output(programs / "python", "-c", STREAM, cwd=tmp_path).split() == sorted(FILES)


@pytest.mark.fuse
def test_it_mounts(programs, published, tmp_path):
    output(programs / "mldpfs", "mount", published, "mount", cwd=tmp_path)
    try:
        assert output("diff", "-r", "source", "mount", cwd=tmp_path) == ""
    finally:
        output(programs / "mldpfs", "unmount", "mount", cwd=tmp_path)


@pytest.mark.fuse
def test_the_demo(pytestconfig, tmp_path):
    lines = output(sys.executable, pytestconfig.rootpath / "examples/demo.py", cwd=tmp_path).splitlines()
    assert "read 1,797 files that equal their sources" in lines[1]
    assert float(lines[-1].split()[2].rstrip("%")) >= 95
