"""Describe the installed clickmill's public surface: ``python -P probe.py FILE``.

Run it in a release's unpacked folder, with a Prefect server that has the work pool ``cpus``. The
commands share this one process, because importing takes far longer than their work. It finds
everything by public names. What came after release 0.1.0 is probed in the folder ``feed``.
"""

import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
import typing
from contextlib import contextmanager
from importlib import import_module, metadata
from pathlib import Path

import httpx
import pyarrow.parquet as pq
import typer
from prometheus_client.parser import text_string_to_metric_families
from pydantic import TypeAdapter

(SCRIPT,) = metadata.entry_points(group="console_scripts", name="clickmill")
BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "minItems", "maxItems")


def clickmill(*words, statuses=(0,)):
    """The object that ``clickmill WORDS --json`` prints."""
    sys.argv[1:] = [*words, "--json"]
    errors = os.dup(2)
    with tempfile.TemporaryFile() as out:
        os.dup2(out.fileno(), 1)
        try:
            SCRIPT.load()()
        except SystemExit as ended:
            if (ended.code or 0) not in statuses:
                raise
        finally:
            os.dup2(errors, 2)  # A command sends both streams to its log for good.
        out.seek(0)
        return json.load(out)


def printed():
    """Every form of ``--json`` that takes no training."""
    champion, recipe = "models:/criteo@champion", "recipe.toml"
    run = clickmill("run", recipe)
    warm = ("--set", f"train.warm_start={champion}")
    found = {
        "run": run,
        "run, with nothing new": clickmill("run", recipe, *warm),
        "run --dry-run": clickmill("run", recipe, "--dry-run"),
        "dlrm --dry-run": clickmill("dlrm", "--data", "day_0.gz", "--dry-run"),
        "deploy": clickmill("deploy", recipe, "--pool", "cpus"),
        "plan": clickmill("plan", recipe),
        "doctor": clickmill("doctor", statuses=(0, 1)),
        "predict": clickmill("predict", champion, "day_1.gz", "--out", "again.csv"),
        "evaluate": clickmill("evaluate", champion, "day_1.gz"),
        "export": clickmill(
            *("export", champion, "--out", "again", "--data", "day_0.gz"),
            *("--set", 'export.formats=["torchscript"]'),
        ),
        "runs": clickmill("runs"),
        "show": clickmill("show", champion),
        "fetch": clickmill("fetch", "criteo"),
        "status": clickmill("status", recipe, "--set", "schedule.quiet_minutes=0"),
        "gc": clickmill("gc", "--days", "0", "--dry-run"),
    }
    from mlflow import MlflowClient

    # Moving the champion takes a second version, and a copy of the first will do.
    store = f"sqlite:///{Path.cwd()}/.clickmill/mlflow.db"
    client = MlflowClient(store, store)
    first = client.get_model_version("criteo", "1")
    copy = client.create_model_version("criteo", first.source, first.run_id, first.tags)
    found["promote"] = clickmill("promote", f"criteo/{copy.version}")
    found["rollback"] = clickmill("rollback", "criteo")
    return found


def printed_of_feed():
    recipe, days = "recipe.toml", ("--from", "2021-03-01", "--to", "2021-03-02")
    return {
        "predict, with other labels": clickmill(
            "predict", "models:/feed@champion", "day_4.parquet", "--out", "again.csv"
        ),
        "status, with a champion's series": clickmill(
            "status", recipe, "--set", "schedule.quiet_minutes=0", statuses=(0, 1)
        ),
        "run, with a time column and catch-up": clickmill("run", recipe),
        "compare": clickmill("compare", "feed/1", "feed/3", "day_4.parquet"),
        "sweep": clickmill("sweep", recipe, "--trials", "2"),
        "backfill": clickmill("backfill", recipe, *days),
    }


@contextmanager
def serving(model, **options):
    """The address of ``clickmill serve``."""
    command = [Path(sys.executable).with_name("clickmill"), "serve", model, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as server:
        try:
            yield server.stdout.readline().split()[-1]
        finally:
            server.terminate()


def routes():
    """What the server answers, and its routes' methods and its metrics' labels."""
    rows = pq.read_table("day_4.parquet", columns=["item", "tab", "age", "seen", "at"])
    rows = [row | {"at": row["at"].isoformat()} for row in rows.slice(0, 50).to_pylist()]
    with serving("models:/feed@champion") as address, httpx.Client(base_url=address) as client:
        replies = {
            "/rank": client.post("/rank", json={"shared": {}, "candidates": rows}),
            "/invocations": client.post("/invocations", json={"dataframe_records": rows}),
            "/health": client.get("/health"),
            "/ping": client.get("/ping"),
        }
        answers = {route: reply.raise_for_status().json() for route, reply in replies.items()}
        answers["/rank, refused"] = client.post("/rank", json={}).json()
        found = {
            route: [*methods]
            for route, methods in client.get("/openapi.json").json()["paths"].items()
        }
        for family in text_string_to_metric_families(client.get("/metrics").text):
            if family.name.startswith("clickmill_") and not family.name.endswith("_created"):
                found[family.name] = sorted({key for each in family.samples for key in each.labels})
    return answers, found


def commands():
    root = typer.main.get_command(import_module(SCRIPT.module).app)
    found = {name: parameters(each) for name, each in {"clickmill": root, **root.commands}.items()}
    found["dlrm"] |= dlrm_flags()
    return found


def parameters(command):
    found = {flag: {} for flag in command.context_settings.get("help_option_names", [])}
    place = 0
    for parameter in command.params:
        names = [*parameter.opts, *parameter.secondary_opts]
        if parameter.param_type_name == "argument":
            place += 1
            names = [f"argument {place}"]
        schema = TypeAdapter(parameter.type_descriptor.annotation).json_schema()
        schema |= {"minimum": parameter.min, "maximum": parameter.max}
        described = {
            "takes": takes(schema, schema.get("$defs")),
            "default": json.dumps(parameter.default, default=str),
            "required": parameter.required,
        }
        if parameter.param_type_name == "argument":
            # Two arguments of one type could otherwise change places unnoticed.
            described["shown as"] = parameter.metavar
        found |= dict.fromkeys(names, described)
    return found


def dlrm_flags():
    """argparse reads them, and its help gives each one's form and default."""
    command = [sys.executable, "-P", "-m", "clickmill.dlrm", "--help"]
    text = subprocess.check_output(command, env=os.environ | {"COLUMNS": "1000"}, text=True)
    found = {}
    for entry in re.split(r"\n  (?=-)", text)[1:]:
        flag, value = re.match(r"(?:-\w, )?(--[\w-]+)(?: (\S+))?", entry).groups("no value")
        default = re.search(r"\(default: (.*)\)", entry)
        takes = value.strip("{}").split(",") if value.startswith("{") else [value]
        found[flag] = {"takes": takes, "default": default and default[1]}
    return found


def flow_parameters(flow):
    schema = flow.parameters.model_dump_for_openapi()
    return {
        name: {
            "takes": takes(each, schema["definitions"]),
            "default": json.dumps(each.get("default")),
            "required": name in schema["required"],
        }
        for name, each in schema["properties"].items()
    }


def flows_and_recipe():
    from flows.backfill import backfill
    from flows.pipeline import pipeline
    from flows.sweep import sweep

    flows = {flow.name: flow_parameters(flow) for flow in (pipeline, backfill, sweep)}
    model = typing.get_type_hints(pipeline.fn)["recipe"]
    schema = model.model_json_schema()

    def keys(section, defaults, prefix=""):
        for name, each in section["properties"].items():
            inner = resolved(each, schema["$defs"])
            if "properties" in inner:
                yield from keys(inner, defaults[name], f"{prefix}{name}.")
            else:
                default = json.dumps(defaults[name])
                yield prefix + name, {"takes": takes(inner, schema["$defs"]), "default": default}

    recipe = dict(keys(schema, model().model_dump(mode="json", warnings=False)))
    return {"flow": flows, "recipe": recipe}


def resolved(schema, definitions):
    return definitions[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema


def takes(schema, definitions):
    """The kinds of value that a JSON schema allows, one text for each."""
    schema = resolved(schema, definitions)
    if "anyOf" in schema:
        return [kind for each in schema["anyOf"] for kind in takes(each, definitions)]
    if "enum" in schema or "const" in schema:
        return [*map(json.dumps, schema.get("enum") or [schema["const"]])]
    bounds = (f"{key}={schema[key]:.12g}" for key in BOUNDS if schema.get(key) is not None)
    kind = " ".join([schema.get("type", "any"), *bounds])
    if isinstance(inner := schema.get("items") or schema.get("additionalProperties"), dict):
        return [f"{kind} of {each}" for each in takes(inner, definitions)]
    return [kind]


def signature(function):
    found = {}
    for place, each in enumerate(inspect.signature(function).parameters.values(), 1):
        starred = each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        found[each.name] = {
            "passed": each.kind.description + f", {place}" * (each.kind < each.KEYWORD_ONLY),
            "takes": inspect.formatannotation(each.annotation).split(" | "),
            "default": None if each.default is each.empty else repr(each.default),
            "required": each.default is each.empty and not starred,
        }
    return found


def functions():
    from torchx.specs.finder import get_components

    from clickmill import load, run
    from clickmill.fbgemm import prepare

    ours = {name: each for name, each in get_components().items() if name.startswith("clickmill.")}
    model = load("export")
    public = (load, run, prepare, model.predict, model.rank, model.probabilities)
    return {
        "components": {name: signature(each.fn) for name, each in ours.items()},
        "python": {each.__name__: signature(each) for each in public},
    }


if __name__ == "__main__":
    out = Path(sys.argv[1]).absolute()
    results = printed()
    surface = {"commands": commands(), **flows_and_recipe(), **functions()}
    if Path("feed").exists():
        os.chdir("feed")
        os.environ["CLICKMILL_WORKDIR"] = os.path.abspath(".clickmill")
        answers, surface["routes"] = routes()
        results |= answers | printed_of_feed()
    out.write_text(json.dumps({"surface": surface, "printed": results}))
