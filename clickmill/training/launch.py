"""The recipe's ``[launch]`` section."""

from typing import Literal

from pydantic import Field

from clickmill.section import Section


class LaunchConfig(Section):
    """Where training runs. Nothing here changes what is learnt."""

    scheduler: Literal["local"] = Field(default="local", description="The TorchX scheduler.")
    nodes: int = Field(default=1, ge=1, description="Number of nodes.")
    procs_per_node: int = Field(
        default=1, ge=1, description="Ranks on each node. With CUDA, one for each GPU."
    )
    device: Literal["auto", "cpu", "cuda"] = Field(
        default="auto", description="auto: CUDA where there are GPUs."
    )
    memory_gb: float | None = Field(
        default=None, gt=0, description="Host memory of a node. Left out: this machine's."
    )
    gpu_memory_gb: float | None = Field(
        default=None, gt=0, description="Memory of one GPU. Left out: as found."
    )
    max_restarts: int = Field(
        default=3, ge=0, description="Restarts from the last checkpoint after a fault."
    )
    timeout_seconds: float = Field(
        default=900, gt=0, description="A job that makes no progress for this long has hung."
    )

    @property
    def world_size(self) -> int:
        return self.nodes * self.procs_per_node
