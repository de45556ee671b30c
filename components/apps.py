"""Components for ``torchx run``. TorchX makes each docstring the component's ``--help``.

TorchX 0.7 reads the annotations as text, and knows only ``typing``'s spellings.
"""
# ruff: noqa: UP006, UP035, UP045

from typing import Dict, List, Optional

from torchx import specs

from components.app import command_app


def run(
    *args: str,
    procs: Optional[int] = None,
    image: Optional[str] = None,
    cpu: int = 2,
    gpu: int = 0,
    memMB: int = 8192,
    h: Optional[str] = None,
    env: Optional[Dict[str, str]] = None,
    mounts: Optional[List[str]] = None,
) -> specs.AppDef:
    """Run the whole pipeline as one job, from click logs to a registered model.

    Args:
        args: after --, the arguments of `clickmill run`, such as: kaggle --data train.txt
        procs: training ranks on the node; else one for each GPU, or as the recipe says
        image: a container image with clickmill in it; else this Python environment
        cpu: CPUs of the node
        gpu: GPUs of the node
        memMB: memory of the node, in MB
        h: a named resource, in place of cpu, gpu and memMB
        env: variables for the job, such as CLICKMILL_STORE=s3://bucket/stages
        mounts: for containers, such as type=bind,src=/data,dst=/data
    """
    resource = specs.resource(cpu=cpu, gpu=gpu, memMB=memMB, h=h)
    ranks = (resource.gpu or None) if procs is None else procs
    settings = [] if ranks is None else [f"--set=launch.procs_per_node={ranks}"]
    return command_app("run", [*settings, *args], resource, image, env, mounts)


def predict(
    *args: str,
    image: Optional[str] = None,
    cpu: int = 2,
    memMB: int = 4096,
    h: Optional[str] = None,
    env: Optional[Dict[str, str]] = None,
    mounts: Optional[List[str]] = None,
) -> specs.AppDef:
    """Score files with an exported or registered model, on the cores of one node.

    Args:
        args: after --, the arguments of `clickmill predict`: MODEL FILE... --out scores.parquet
        image: a container image with clickmill in it; else this Python environment
        cpu: CPUs of the node
        memMB: memory of the node, in MB
        h: a named resource, in place of cpu and memMB
        env: variables for the job, such as MLFLOW_TRACKING_URI=http://mlflow:5000
        mounts: for containers, such as type=bind,src=/data,dst=/data
    """
    resource = specs.resource(cpu=cpu, gpu=0, memMB=memMB, h=h)
    return command_app("predict", args, resource, image, env, mounts)
