"""Running release 0.1.0 from git, and this checkout in the same way, for benchmarks to compare.

Both run on this environment's Python and packages, so only clickmill's own code differs::

    seconds, printed = release().command("run", "--data", logs, "--workdir", folder, "--json")
    release().call("clickmill.data.synthetic:write_criteo", logs, 1000)

``python -m benchmarks.release WORD...`` is the release's ``clickmill WORD...``.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.processes import timed_command

COMMIT = "d823001"
_ROOT = Path(__file__).resolve().parents[1]
_CALL = """
import pathlib, pickle, pkgutil, sys
file = pathlib.Path(sys.argv[1])
function, arguments, keywords = pickle.loads(file.read_bytes())
file.write_bytes(pickle.dumps(pkgutil.resolve_name(function)(*arguments, **keywords)))
"""


@dataclass(frozen=True)
class Source:
    """A source tree of clickmill. Its processes and their children import it, not the installed."""

    name: str
    folder: Path

    def command_line(self, *words: object) -> list[str]:
        """What starts ``clickmill WORDS``, by the entry point that this tree declares."""
        project = tomllib.loads((self.folder / "pyproject.toml").read_text())["project"]
        module, _, function = project["scripts"]["clickmill"].partition(":")
        return self._python(f"from {module} import {function}; {function}()", *words)

    def command(self, *words: object) -> tuple[float, str]:
        """The seconds and standard output of ``clickmill WORDS``. A failure ends the benchmark."""
        return timed_command(self.command_line(*words))

    def call(self, function: str, *arguments: Any, **keywords: Any) -> Any:
        """Call this tree's ``MODULE:FUNCTION``, also one of its benchmarks, in a new process."""
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "call")
            file.write_bytes(pickle.dumps((function, arguments, keywords)))
            timed_command(self._python(_CALL, file))
            return pickle.loads(file.read_bytes())

    def script(self, code: str, *words: object) -> str:
        """What Python code prints that imports this tree. The words are its ``sys.argv[1:]``."""
        return timed_command(self._python(code, *words))[1]

    def _python(self, code: str, *words: object) -> list[str]:
        python = [sys.executable, "-P", "-c", code]
        return ["env", f"PYTHONPATH={self.folder}", *python, *map(str, words)]


def checkout() -> Source:
    """The working tree, with its uncommitted changes."""
    return Source("checkout", _ROOT)


def release() -> Source:
    """Release 0.1.0. The first call on a machine copies it from git into clickmill's cache."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "clickmill" / "releases" / COMMIT
    if not folder.exists():
        archive = subprocess.run(["git", "-C", _ROOT, "archive", COMMIT], stdout=subprocess.PIPE)
        if archive.returncode:
            sys.exit(f"This needs a clone with the commit {COMMIT}. Try `git fetch --unshallow`.")
        folder.parent.mkdir(parents=True, exist_ok=True)
        partial = Path(tempfile.mkdtemp(dir=folder.parent))
        subprocess.run(["tar", "-x", "-C", partial], input=archive.stdout, check=True)
        partial.rename(folder)
    return Source("0.1.0", folder)


if __name__ == "__main__":
    os.execvp("env", release().command_line(*sys.argv[1:]))
