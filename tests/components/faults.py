"""Ways to make life hard for a job."""

#: A name that a shell, TorchX, torchrun or Kubernetes would each read as something else.
ODD = "a b'c\" $(touch oops) `touch oops` ${app_id} $$ $(HOME)\n#SBATCH é,;"


def at_checkpoints(*actions):
    """A listener that takes the next action at each new checkpoint."""
    waiting = [*actions]

    def listener(event):
        if event["kind"] == "checkpoint" and waiting and not event.get("replayed"):
            waiting.pop(0)()

    return listener
