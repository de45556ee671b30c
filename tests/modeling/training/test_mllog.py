import json
import sys

import pytest
from mlperf_logging.compliance_checker import mlp_compliance, mlp_parser

from clickmill.core.errors import UserError
from clickmill.modeling.training.mllog import MLLOG_FILE
from clickmill.operations.recipes import load_recipe
from clickmill.storage.event_log import EventReader

RULES = "5.1.0"
SETTINGS = (
    "train.mllog=true",
    "train.epochs=2",
    "train.max_steps_per_epoch=8",
    "train.validate_every=6",
)


def parsed(run):
    lines, failed = mlp_parser.parse_file(run.spec.path(MLLOG_FILE), RULES)
    assert not failed
    return [(line.key, line.value["value"], line.value["metadata"]) for line in lines]


def test_the_events_tell_the_run_and_satisfy_the_checker(train, tmp_path):
    run = train("1x2", *SETTINGS)
    lines = parsed(run)
    events = EventReader(run.spec.folder).poll()
    aucs = [e["values"]["val_auc"] for e in events if "val_auc" in e.get("values", ())]
    logged = [(notes["epoch_num"], auc) for key, auc, notes in lines if key == "eval_accuracy"]
    assert logged == [*zip((0.75, 1, 1.5, 2), aucs, strict=True)]
    assert [notes["epoch_num"] for key, _, notes in lines if key == "epoch_stop"] == [0, 1]
    values = {key: value for key, value, _ in lines}
    assert (values["global_batch_size"], values["train_samples"]) == (515, 8 * 515)
    assert (lines[-1][0], lines[-1][2]["status"]) == ("run_stop", "aborted")

    def passes(text):
        (tmp_path / "log").write_text(text)
        checker = mlp_compliance.make_checker("training", RULES, quiet=True, werror=False)
        return mlp_compliance.main(str(tmp_path / "log"), f"training_{RULES}/common.yaml", checker)[
            0
        ]

    # These four are the submitter's to add.
    who = {"org": "o", "platform": "p", "division": "open", "benchmark": "dlrm_dcnv2"}
    blank = {"namespace": "", "time_ms": 0, "event_type": "POINT_IN_TIME", "metadata": {}}
    added = [json.dumps(blank | {"key": f"submission_{k}", "value": v}) for k, v in who.items()]
    with open(run.spec.path(MLLOG_FILE)) as file:
        text = "".join(f":::MLLOG {line}\n" for line in added) + file.read()
    assert passes(text)
    assert not passes(text.replace("run_stop", "other"))


def test_reaching_the_target_stops_the_clock_once(train):
    lines = parsed(train("1x2", *SETTINGS, "train.target_auc=0.01"))
    stops = [(notes["status"], notes["epoch_num"]) for key, _, notes in lines if key == "run_stop"]
    assert stops == [("success", 0.75)]


def test_a_missing_package_is_named_before_any_work(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlperf_logging", None)
    with pytest.raises(UserError, match="Install clickmill with its mlperf extra"):
        load_recipe(settings=["train.mllog=true"])
