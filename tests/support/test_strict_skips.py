import os
import subprocess
import sys

import pytest

SKIPS = {
    "test": "import pytest\ndef test_it(): pytest.skip('no program')",
    "module": "import pytest\npytest.importorskip('no_such_package')\ndef test_it(): pass",
    "unsupported": "from tests.support.needs import skip_unsupported\ndef test_it(): skip_unsupported('no GPU')",
}


@pytest.mark.parametrize(
    ("kind", "ci", "should_fail"),
    [("test", "true", True), ("module", "true", True), ("unsupported", "true", False), ("test", "", False)],
)
def test_ci_fails_on_avoidable_skips(tmp_path, pytestconfig, kind, ci, should_fail):
    (tmp_path / "test_sample.py").write_text(SKIPS[kind])
    environment = {"CI": ci, "PYTHONPATH": str(pytestconfig.rootpath), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", "tests.support.strict_skips"]
    result = subprocess.run(command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True)
    assert (result.returncode != 0) == should_fail
    assert ("CI must not skip" in result.stdout) == should_fail
