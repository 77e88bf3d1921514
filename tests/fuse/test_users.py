"""An ordinary user's mount, through fusermount3, and who else may read it."""

import os
import shutil
import subprocess
import sys
import tempfile

from tests.support.needs import require_program, skip_unsupported

# Runs as root in a private mount namespace. There alone, /dev/fuse is a node of its own with the usual mode, and
# /etc/fuse.conf is the test's. The users keep the right to read files, as the interpreter may lie in root's home.
SCRIPT = """
set -eu
mount -t tmpfs -o mode=1777 scratch "$1"; cd "$1"
mknod -m 666 device c 10 229; mount --bind device /dev/fuse
touch fuse.conf; mount --bind fuse.conf /etc/fuse.conf
export MLDPFS_STORE=$1/store MLDPFS_CACHE_DIR=$1/cache XDG_STATE_HOME=$1/state PYTHONDONTWRITEBYTECODE=1
as() {
    user=$1; shift
    setpriv --reuid $user --regid $user --clear-groups --inh-caps +dac_read_search --ambient-caps +dac_read_search "$@"
}
owner() { as 65534 "$PYTHON" -m mldpfs "$@"; }
stranger() { setpriv --reuid 12345 --regid 12345 --clear-groups "$@"; }
trap 'umount -l mount 2>/dev/null || true' EXIT

mkdir source; echo text > source/file
owner import source data > /dev/null
owner mount data mount > /dev/null
echo "owner: $(as 65534 cat mount/file) $(as 65534 stat -c %u mount/file)"
echo "stranger: $(stranger cat mount/file 2>&1 || true)"
owner unmount mount
echo "not allowed: $(owner mount data mount --allow-other 2>&1 || true)"
echo user_allow_other > fuse.conf
owner mount data mount --allow-other > /dev/null
echo "allowed: $(stranger cat mount/file)"
owner unmount mount
echo "left: $(ls mount)."
"""


def test_unprivileged_user_mounts_and_controls_access():
    require_program("setpriv", "install util-linux")
    if os.geteuid() or subprocess.run(["unshare", "--mount", "true"]).returncode:
        skip_unsupported("only root can become another user; as an ordinary user, every other mount test shows this")
    directory = tempfile.mkdtemp(dir="/tmp")  # tmp_path is closed to other users
    try:
        command = ["unshare", "--mount", "--propagation", "private", "bash", "-c", SCRIPT, "test", directory]
        process = subprocess.run(
            command, env=os.environ | {"PYTHON": sys.executable, "LC_ALL": "C"}, capture_output=True
        )
    finally:
        shutil.rmtree(directory)
    assert process.returncode == 0, process.stderr.decode()
    lines = dict(line.split(": ", 1) for line in process.stdout.decode().splitlines())
    assert lines["owner"] == "text 65534"
    assert "Permission denied" in lines["stranger"]
    assert "'user_allow_other' is set in /etc/fuse.conf" in lines["not allowed"]
    assert (lines["allowed"], lines["left"]) == ("text", ".")
