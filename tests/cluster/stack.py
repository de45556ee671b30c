"""The Compose file's services as plain processes, with its own commands and settings.

In place of a container, each service gets a loopback address and a folder of its own.
"""

import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from clickmill.storage import s3_requests
from tests.processes import wait_until

COMPOSE = Path(__file__).parents[2] / "infra" / "compose.yaml"
PASSWORDS = ("POSTGRES_PASSWORD", "S3_PASSWORD", "MLFLOW_PASSWORD", "PREFECT_PASSWORD")
#: What each image would run its command with.
ENTRYPOINTS = {"s3": ["weed"]}


def compose_config(variables):
    command = ["docker-compose", "-f", COMPOSE, "--profile", "serve", "config", "--format", "json"]
    environment = {"PATH": os.environ["PATH"], **variables}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


class Stack:
    def __init__(self, folder):
        self.folder, self.logs = folder, folder / "logs"
        self.logs.mkdir()
        names = (*PASSWORDS, "MLFLOW_SECRET_KEY", "SERVE_TOKEN")
        self.secrets = {name: secrets.token_hex(12) for name in names}
        chosen = {"CLICKMILL_LOGS": str(self.logs), "CLICKMILL_MODEL": "stack"}
        result = compose_config(self.secrets | chosen)
        assert result.returncode == 0, result.stderr
        self.config = json.loads(result.stdout)
        names = sorted(self.config["services"])
        self.addresses = {name: f"127.0.77.{n}" for n, name in enumerate(names, 1)}
        self._processes = {}

    def start(self, name, **overrides):
        """Start a service, and wait as Compose would: for its health check, or for its end."""
        service = self.config["services"][name]
        home = self.folder / name
        if not home.exists():
            self._prepare(name, service, home)
        command = ENTRYPOINTS.get(name, []) + [self._adapt(name, w) for w in service["command"]]
        with open(self.folder / f"{name}.log", "a") as log:
            process = self._processes[name] = subprocess.Popen(
                command,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **self._context(name, overrides),
            )
        if "healthcheck" not in service:
            assert process.wait(120) == 0, self.log(name)
            return

        def healthy():
            assert process.poll() is None, self.log(name)
            return self.run(name, *service["healthcheck"]["test"][1:]).returncode == 0

        wait_until(healthy, pause=1)

    def run(self, name, *words):
        """What `docker compose exec` would do."""
        words = [self._adapt(name, word) for word in words]
        return subprocess.run(words, capture_output=True, text=True, **self._context(name, {}))

    def environment(self, name):
        settings = self.config["services"][name]["environment"]
        return {key: self._adapt(name, value) for key, value in settings.items()}

    def stop(self, name, how=signal.SIGINT):
        process = self._processes.pop(name)
        if process.poll() is None:
            children = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(how)
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            for each in (process, *children):
                with suppress(psutil.NoSuchProcess):
                    each.kill()
        process.wait()

    def close(self):
        for name in reversed([*self._processes]):
            self.stop(name)

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def _context(self, name, overrides):
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        home = str(self.folder / name)
        base = {"PATH": path, "HOME": home, "TMPDIR": f"{home}/tmp", "PYTHONSAFEPATH": "1"}
        user = "nobody" if name == "postgres" and os.geteuid() == 0 else None
        return {"env": base | self.environment(name) | overrides, "cwd": home, "user": user}

    def _adapt(self, name, text):
        """Put this machine's addresses and folders in place of the container's."""
        text = text.replace("0.0.0.0", self.addresses[name])
        for other, address in self.addresses.items():
            text = re.sub(rf"\b{other}(?=:\d)|(?<=--host=){other}$", address, text)
        inside = r"(^|=)(/(?:data|etc|home|tmp|var|docker-entrypoint-initdb\.d)\b)"
        text = re.sub(inside, rf"\1{self.folder / name}\2", text)
        return re.sub(r"^/logs\b", str(self.logs), text)

    def _prepare(self, name, service, home):
        (home / "tmp").mkdir(parents=True)
        for volume in service.get("volumes", ()):
            Path(self._adapt(name, volume["target"])).mkdir(parents=True, exist_ok=True)
        for config in service.get("configs", ()):
            target = Path(self._adapt(name, config["target"]))
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(
                self._adapt(name, self.config["configs"][config["source"]]["content"])
            )
        if name == "postgres":
            self._initialise_postgres(home)

    def _initialise_postgres(self, home):
        """What the official image's entry point does with an empty volume."""
        settings, context = self.environment("postgres"), self._context("postgres", {})
        (home / "password").write_text(settings["POSTGRES_PASSWORD"])
        if context["user"]:
            for path in (home, *home.rglob("*")):
                shutil.chown(path, context["user"])
        initdb = ["initdb", f"--username={settings['POSTGRES_USER']}", "--pwfile=password"]
        subprocess.run(
            [*initdb, "-E", "UTF8", settings["POSTGRES_INITDB_ARGS"]], check=True, **context
        )
        with open(f"{settings['PGDATA']}/postgresql.conf", "a") as file:
            file.write("unix_socket_directories = ''\n")
        scripts = [path.read_text() for path in home.glob("docker-entrypoint-initdb.d/*.sql")]
        sql = "\n".join([f"CREATE DATABASE {settings['POSTGRES_DB']};", *scripts, ""])
        subprocess.run(
            ["postgres", "--single", "postgres"], input=sql.encode(), check=True, **context
        )


@contextmanager
def stack_with_s3():
    """A stack whose S3 server runs, and is the one that this process uses."""
    # Not under pytest's own folder, which PostgreSQL's user may not enter.
    folder = Path(tempfile.mkdtemp(prefix="clickmill-stack-"))
    folder.chmod(0o755)
    stack = Stack(folder)
    try:
        stack.start("s3")
        stack.start("bucket")
        with pytest.MonkeyPatch.context() as patch:
            for name, value in stack.environment("bucket").items():
                patch.setenv(name, value)
            s3_requests.client.cache_clear()
            yield stack
    finally:
        s3_requests.client.cache_clear()
        stack.close()
        shutil.rmtree(folder)
