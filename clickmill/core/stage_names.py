"""The stages of a run, in their order. ``operations/stages.py`` says what each one does."""

from typing import Literal, get_args

#: The stages of every run, which users name in ``--redo`` and ``--until``.
StageName = Literal["preprocess", "features", "train", "evaluate", "quantize", "export"]
STAGES: tuple[str, ...] = get_args(StageName)
#: With ``train.catch_up`` these come before the export. They are the features and train stages
#: again, as a warm start from the measured model on its held-out rows.
CATCH_UP_STAGES = ("held_out", "catch_up")
ALL_STAGES = (*STAGES[:-1], *CATCH_UP_STAGES, STAGES[-1])
