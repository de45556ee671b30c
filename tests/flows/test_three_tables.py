"""Every command of the example with three tables, as it is written there."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import tomllib
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.commands import eventually, finish
from tests.servers import answers, free_port, stopped_after

EXAMPLE = Path(__file__).parents[2] / "examples" / "three_tables"


@pytest.mark.long
def test_three_raw_tables_end_in_a_ranking_of_known_and_new_items(user):
    shutil.copy(EXAMPLE / "make_tables.py", user.folder)
    page, port = (EXAMPLE / "README.md").read_text(), str(free_port())
    with ExitStack() as running:
        for kind, block in re.findall(r"```(sh|python)\n(.*?)```", page, re.DOTALL):
            if kind == "python":
                code = f"{block}print(scores.tolist())"
                printed = finish(user.start("-P", "-c", code, program="python")).stdout
                scores = np.array(json.loads(printed.splitlines()[-1]))
            for line in block.replace("\\\n", "").splitlines() if kind == "sh" else ():
                program, *words = shlex.split(line.replace(":8000", f":{port}"))
                if program == "curl":
                    answer = subprocess.check_output([program, "--noproxy", "*", *words])
                elif words[0] == "serve":
                    running.enter_context(stopped_after(user.start(*words, "--port", port)))
                    eventually(lambda: answers(f"http://127.0.0.1:{port}/health"))
                else:
                    finish(user.start(*words, program=program))
    data = tomllib.loads((user.folder / "recipe.toml").read_text())["data"]
    assert ({*data["numbers"]}, data["position"]) == ({"age", "price"}, "position")
    assert json.loads(answer)["probabilities"] == pytest.approx(scores[[3, 4, 950]], abs=1e-6)
    truth = runpy.run_path(str(EXAMPLE / "make_tables.py"))["true_logit"](7, np.arange(1000))
    both = pd.DataFrame({"score": scores, "truth": truth})
    known, new = (part.corr("spearman").score.truth for part in (both[:900], both[900:]))
    print(f"Rank correlation with the truth: {known:.3f} for known items, {new:.3f} for new ones")
    assert min(known, new) > 0.7
