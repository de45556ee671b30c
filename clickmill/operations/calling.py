"""The implementation of ``clickmill.run``, which calls the command in a subprocess.

A subprocess keeps the caller's ``flows`` and ``tasks`` modules, Prefect settings and signal
handlers apart from the run's.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

from clickmill.config import dotted_keys
from clickmill.core.errors import ClickmillError, UserError

Place = str | os.PathLike[str]
_ERROR = "Error: "


def call_run(
    recipe: Place | None,
    data: Place | Sequence[Place] | None,
    settings: Mapping[str, Any] | Sequence[str] | None,
    promote: bool,
    workdir: Place | None,
) -> dict[str, Any]:
    """Run ``clickmill run``: show its progress, and return its result or raise its error."""
    paths = [data] if isinstance(data, str | os.PathLike) else data or []
    if isinstance(settings, Mapping):
        settings = [f"{key}={_as_toml(key, value)}" for key, value in dotted_keys(settings)]
    elif isinstance(settings, str):
        settings = [settings]
    words = [f"--data={os.fspath(path)}" for path in paths]
    words += [f"--set={each}" for each in settings or []]
    if promote:
        words.append("--promote")
    if workdir is not None:
        words.append(f"--workdir={workdir}")
    if recipe is not None:
        words += ["--", os.fspath(recipe)]
    # PREFECT__ variables name the caller's flow run, which the subprocess must not join.
    # Jupyter asks every program for colours, which would hide the error from us.
    withheld = ("PREFECT__", "FORCE_COLOR", "CLICOLOR_FORCE", "TTY_COMPATIBLE")
    env = {name: value for name, value in os.environ.items() if not name.startswith(withheld)}
    command = [sys.executable, "-P", "-m", "clickmill_cli", "run", "--json", *words]
    error_lines: list[str] = []
    with tempfile.TemporaryFile() as out:
        # In its own session, it gets one signal from us, and no second one from the terminal.
        process = subprocess.Popen(
            command, env=env, stdout=out, stderr=subprocess.PIPE, text=True, start_new_session=True
        )
        try:
            for line in process.stderr or ():
                if error_lines or line.startswith(_ERROR):
                    error_lines.append(line)
                else:
                    print(line, end="", file=sys.stderr, flush=True)
        except BaseException:
            process.terminate()
            raise
        finally:
            process.communicate()
        if process.returncode:
            message = "".join(error_lines).removeprefix(_ERROR).strip()
            kind = UserError if process.returncode == 2 else ClickmillError
            raise kind(message or f"The run's process ended with status {process.returncode}.")
        out.seek(0)
        return json.load(out)


def _as_toml(key: str, value: Any) -> str:
    if value is None:
        raise UserError(f"The setting {key} is None. Leave it out to get its default.")
    if isinstance(value, Mapping):
        pairs = (f"{_as_toml(key, name)} = {_as_toml(key, each)}" for name, each in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(_as_toml(key, each) for each in value)}]"
    plain = value.item() if hasattr(value, "item") else value  # NumPy's numbers.
    return json.dumps(plain, ensure_ascii=False, default=str)
