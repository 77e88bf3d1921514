"""Virtual environments for the peers, whose pinned dependencies conflict with those of mldpfs."""

from __future__ import annotations

import subprocess
import sys
import sysconfig
from pathlib import Path

PACKAGES = {
    "peers": [
        "torch==2.14.1",
        "torchvision==0.29.1",
        "litdata==0.2.78",
        "obstore==0.12.1",
        "zstd==1.5.7.2",
        "webdataset==1.0.2",
        "datasets==5.2.0",
        "pylance==15.0.0",
        "s3fs==2026.9.0",
    ],
    "mosaic": ["mosaicml-streaming==0.13.0"],
    "packing": ["zephon==0.2.0", "grain==0.2.19", "array-record==0.10.0", "pyarrow==27.0.0"],
    "spdl": ["spdl-core==0.8.0", "spdl-io==0.8.0"],
}
# Mosaic conflicts with HF datasets, but reuses the torch installation (several GB) of its base environment.
BASES = {"mosaic": "peers", "spdl": "peers"}


def ensure_environment(root: Path, name: str) -> Path:
    """Install the environment `name` if it is missing or outdated, and return the path of its interpreter."""
    environment_directory = root / name
    interpreter = environment_directory / "bin" / "python"
    marker_path, requirements = environment_directory / "installed", " ".join(PACKAGES[name])
    if not (marker_path.exists() and marker_path.read_text() == requirements):
        print(f"  installing {requirements}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", environment_directory], check=True)
        if base := BASES.get(name):
            ensure_environment(root, base)
            (_get_site_packages(environment_directory) / "base.pth").write_text(f"{_get_site_packages(root / base)}\n")
        install_command = [interpreter, "-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts"]
        subprocess.run([*install_command, *PACKAGES[name]], check=True)
        marker_path.write_text(requirements)
    return interpreter


def _get_site_packages(environment_directory: Path) -> Path:
    return Path(sysconfig.get_path("purelib", "posix_prefix", {"base": str(environment_directory)}))
