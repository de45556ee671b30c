"""Every command of the tutorial, as it is written there, on a generated log."""

import json
import os
import re
import shlex
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.commands import eventually
from tests.servers import answers, free_port, stopped_after, up

PAGE = Path(__file__).parents[2] / "docs" / "tutorial.md"


def write_logs(folder):
    random, rows = np.random.default_rng(0), 8000
    appeal = random.normal(size=200)
    folder.mkdir()
    for day in (1, 2, 3):
        users, items = random.integers(200, size=(2, rows))
        price = random.lognormal(size=rows)
        clicked = random.random(rows) < 1 / (1 + np.exp(1 - appeal[items] + np.log(price) / 2))
        log = {"clicked": clicked.astype(int), "user_id": users, "item_id": items, "price": price}
        pd.DataFrame(log).to_parquet(file := folder / f"2020-02-0{day}.parquet")
        os.utime(file, (time.time() - 3600,) * 2)  # A schedule waits for a file to settle.


@pytest.mark.long
def test_the_tutorial_ends_with_a_served_champion(user):
    write_logs(user.folder / "logs")
    recipe, port, answer = user.folder / "shop.toml", str(free_port()), None
    with ExitStack() as running:
        for kind, block in re.findall(r"```(sh|toml)\n(.*?)```", PAGE.read_text(), re.DOTALL):
            if block.startswith("name"):
                recipe.write_text(re.sub(r"(?m)^name = .*\n", block, recipe.read_text()))
            elif kind == "toml":
                recipe.write_text(f"{recipe.read_text()}\n{block}")
            for line in block.replace("\\\n", "").splitlines() if kind == "sh" else ():
                program, *words = shlex.split(line.replace(":8000", f":{port}"))
                if program == "curl":
                    answer = json.loads(
                        subprocess.check_output([program, "--noproxy", "*", *words])
                    )
                elif words[0] == "up":
                    running.enter_context(up(user, *words[1:]))
                elif words[0] == "serve":
                    running.enter_context(stopped_after(user.start(*words, "--port", port)))
                    eventually(lambda: answers(f"http://127.0.0.1:{port}/health"))
                else:
                    user.run(*words)
    assert (answer["version"], len(answer["probabilities"])) == (1, 2)
    assert [move["version"] for move in user.json("show", "shop")["moves"]] == [1, 2, 1]
