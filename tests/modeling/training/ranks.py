"""Gloo ranks that stay up between tests, because importing TorchRec is most of a launch."""

import multiprocessing
import os
import signal
import socket
import traceback
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import torch
from torch.distributed import TCPStore

from clickmill.config.launch import LaunchConfig
from clickmill.core.errors import ClickmillError
from clickmill.core.events import Events
from clickmill.formats.manifests import to_record
from clickmill.storage.event_log import logged_events
from tests.modeling.training.kinks import without_kinks


class Ranks:
    def __init__(self, nodes, procs):
        self.settings = [f"launch.nodes={nodes}", f"launch.procs_per_node={procs}"]
        listener = socket.create_server(("127.0.0.1", 0))
        address = listener.getsockname()
        self._store = store = TCPStore(*address, is_master=True, master_listen_fd=listener.detach())
        context = multiprocessing.get_context("spawn")
        self._pipes, self._processes = [], []
        for rank in range(nodes * procs):
            ours, theirs = context.Pipe()
            arguments = (theirs, rank, nodes, procs, store.port, os.getpid())
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)

    def call(self, function, *arguments):
        """Run ``function(world, *arguments)`` on every rank. Returns or raises as rank 0 does."""
        answers = []
        try:
            for pipe in self._pipes:
                pipe.send((function, arguments))
            for pipe in self._pipes:
                assert pipe.poll(300), "a rank hangs"
                answers.append(pipe.recv())
        except (EOFError, ConnectionError):
            self.close()  # A rank has died, which would fail later tests too.
            raise
        for answer in answers:
            if isinstance(answer, Exception):
                if len(answers) > 1 and not isinstance(answer, ClickmillError):
                    self.close()  # The ranks may be out of step, which would fail later tests.
                raise answer
        return answers[0]

    @property
    def closed(self):
        return not self._processes[0].is_alive()

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()


def _serve(pipe, rank, nodes, procs, port, parent):
    from clickmill.core.process import die_with

    die_with(parent)
    place = {"RANK": rank, "WORLD_SIZE": nodes * procs, "GROUP_RANK": rank // procs}
    place |= {"LOCAL_RANK": rank % procs, "LOCAL_WORLD_SIZE": procs}
    place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_USE_AGENT_STORE": True}
    os.environ |= {name: str(value) for name, value in place.items()}
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo"}
    torch.set_num_threads(1)
    from clickmill.modeling.training.ranks.world import join

    launch = LaunchConfig(nodes=nodes, procs_per_node=procs, device="cpu", timeout_seconds=200)
    world = join(launch)
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send(function(world, *arguments))
        except Exception as error:
            traceback.print_exc()
            pipe.send(error)


def train(world, spec, stop_at=None, smooth_relu=False, step="one thread"):
    """The train stage. With ``stop_at``, the last rank gets SIGTERM during that step.

    ``step`` may give one rank "two threads", or the step of a "gpu" or a "gpu without graphs".
    """
    from clickmill.modeling.training import stage
    from clickmill.modeling.training.learner import Learner
    from tests.modeling.training.as_on_gpu import Graph, as_on_gpu

    original, replays = Learner.step, Graph.replays

    def signalled(self, batches, number):
        if number + 1 == stop_at and world.rank == world.size - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return original(self, batches, number)

    events = logged_events(spec.folder) if world.rank == 0 else Events()
    with (
        mock.patch.object(Learner, "step", signalled),
        without_kinks() if smooth_relu else nullcontext(),
        as_on_gpu(graphs=step == "gpu") if "gpu" in step else nullcontext(),
    ):
        result = stage.run(spec, events, replace(world, cores=2 if step == "two threads" else 1))
    assert step != "gpu" or Graph.replays - replays == result.steps - result.resumed_from_step - 3
    return to_record(result)


def learner_of(world, spec):
    """As the stage builds it for a fresh start, before its tables have values."""
    from clickmill.modeling.training.learner import Learner
    from clickmill.modeling.training.plan import resolve_plan

    return Learner(spec, resolve_plan(spec, None, world, Events()), world)
