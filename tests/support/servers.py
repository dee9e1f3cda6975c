"""Starts real servers on loopback, and stops them again."""

import getpass
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx

from tests.support import upstream


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serving(command, port, ready="/health", status=200, **options):
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen([str(part) for part in command], stdout=log, stderr=log, **options)
        try:
            for _ in range(1200):
                with suppress(httpx.TransportError):
                    if httpx.get(url + ready, trust_env=False).status_code == status:
                        break
                if process.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} did not start: {log.read()[-2000:].decode()}")
                time.sleep(0.05)
            yield SimpleNamespace(url=url, port=port, process=process)
        finally:
            process.terminate()
            try:
                process.wait(5)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def llama_server(*arguments, binary=None):
    port = free_port()
    return serving([binary or upstream.server(), "--host", "127.0.0.1", "--port", port, *arguments], port)


def postgres_folder():
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return found and Path(found).resolve().parent


@contextmanager
def postgres():
    # PostgreSQL refuses to run as root.
    user = "postgres" if getpass.getuser() == "root" else None
    port, tools = free_port(), postgres_folder()
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def run(tool, *arguments):
            command = [tools / tool, "-D", f"{folder}/data", *arguments]
            subprocess.run(command, check=True, user=user, cwd=folder, stdout=subprocess.DEVNULL)

        run("initdb", "-U", "turnchain", "-A", "trust", "-E", "UTF8", "--no-sync")
        run("pg_ctl", "-w", "-l", f"{folder}/log", "-o", f"-p {port} -h 127.0.0.1 -k {folder}", "start")
        try:
            yield f"postgresql://turnchain@127.0.0.1:{port}"
        finally:
            run("pg_ctl", "-m", "immediate", "stop")
