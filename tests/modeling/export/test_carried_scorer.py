"""The scorer package that every export carries beside its ``scoring.py``."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from clickmill import scorer
from clickmill.core.errors import DamagedError
from clickmill.serving.loading import verify_stored

PACKAGE = Path(scorer.__file__).parent


@pytest.fixture
def export(trained, tmp_path):
    return Path(shutil.copytree(trained["export"].path, tmp_path / "export"))


def sources(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.py")}


def test_it_is_the_package_as_it_is(export):
    assert sources(export / "scorer") == sources(PACKAGE)


def test_two_exports_in_one_process_each_run_their_own_code(export, tmp_path):
    other = Path(shutil.copytree(export, tmp_path / "other"))
    with open(other / "scorer" / "scorer.py", "a") as file:
        file.write("def score_columns(labels): return ['other']\n")
    first, second = (runpy.run_path(str(each / "scoring.py")) for each in (export, other))
    assert first["score_columns"](["click"]) == ["probability"]
    assert second["score_columns"](["click"]) == ["other"]


def test_scoring_py_alone_says_what_it_lacks(export):
    shutil.rmtree(export / "scorer")
    with pytest.raises(ImportError, match=r"needs the export's folder .*scorer\. Copy that too"):
        runpy.run_path(str(export / "scoring.py"))


def test_damage_to_its_code_is_found_and_named(export):
    damaged = export / "scorer" / "kinds" / "dense.py"
    damaged.write_text(damaged.read_text().replace("float32", "float16"))
    with pytest.raises(DamagedError) as raised:
        verify_stored(str(export))
    assert raised.value.location == str(damaged)
    model = runpy.run_module("clickmill.operations.registry.served_model")
    with pytest.raises(ValueError, match=r"dense\.py is damaged"):
        model["_verify_code"](export)


def test_its_class_and_its_errors_pass_between_processes_and_it_may_be_linked(export, tmp_path):
    (linked := tmp_path / "linked").mkdir()
    shutil.move(export / "scoring.py", linked / "blob")
    (export / "scoring.py").symlink_to(linked / "blob")
    (export / "use.py").write_text(
        "import multiprocessing, scoring\n"
        "def refusal(kind):\n"
        "    kind('.').predict([{}])\n"
        "if __name__ == '__main__':\n"
        "    with multiprocessing.get_context('spawn').Pool(1) as pool:\n"
        "        try: pool.apply_async(refusal, [scoring.Scorer]).get(100)\n"
        "        except ValueError as error: print(error)\n"
    )
    printed = subprocess.check_output([sys.executable, "-E", "use.py"], cwd=export, text=True)
    assert printed.startswith("Row 1 is empty.")
