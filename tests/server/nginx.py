"""Real nginx on loopback, with the configuration from the docs. The benchmarks use it too."""

import getpass
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support.minio import find_free_port

DOCUMENTED_CONFIG = Path(__file__).parents[2] / "docs" / "nginx.conf"
NGINX_BINARY = shutil.which("nginx") or "/usr/sbin/nginx"  # Debian leaves sbin out of a user's PATH
_CERTIFICATE_COMMAND = (
    "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 -subj /CN=127.0.0.1"
    " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
)


@contextmanager
def run_nginx(directory, upstream_port, tls=False):
    """Yield nginx's URL. Only the addresses and cache directory differ from the docs. `tls` creates `cert.pem`."""
    directory.mkdir(parents=True, exist_ok=True)
    port, site = find_free_port(), DOCUMENTED_CONFIG.read_text()
    listen = f"listen 127.0.0.1:{port}"
    if tls:
        subprocess.run(_CERTIFICATE_COMMAND.split(), cwd=directory, check=True, capture_output=True)
        listen += " ssl; ssl_certificate cert.pem; ssl_certificate_key key.pem"
    replacements = {":8642": f":{upstream_port}", "listen 8080": listen, "/var/cache/nginx": directory}
    for original, replacement in replacements.items():
        assert site.count(original) == 1
        site = site.replace(original, str(replacement))
    temp_paths = " ".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    main = f"daemon off; user {getpass.getuser()}; pid nginx.pid; worker_processes 2; events {{}}"
    (directory / "nginx.conf").write_text(f"{main} http {{ access_log off; {temp_paths}\n{site} }}")
    with subprocess.Popen([NGINX_BINARY, "-p", directory, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            while not _is_listening(port):
                assert process.poll() is None, "nginx did not start"
                time.sleep(0.02)
            yield f"{'https' if tls else 'http'}://127.0.0.1:{port}"
        finally:
            process.terminate()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
