"""What a registered model's versions are today, in words: champion, rolled back, replaced…"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion

from clickmill.operations.registry import versions
from clickmill.operations.registry.client import FORMAT
from clickmill.operations.registry.versions import CHALLENGER, CHAMPION, Move

_LONGEST_REASON = 400


@dataclass(frozen=True)
class Registry:
    """A registered model's versions, aliases and moves, as they were read at one time."""

    name: str
    #: Those that clickmill made, by number.
    known: Mapping[int, ModelVersion]
    held: Mapping[str, int]
    moves: Sequence[Move]

    @classmethod
    def read(cls, client: MlflowClient, name: str) -> Self:
        found, held = versions.list_versions(client, name), versions.aliases(client, name)
        known = {int(version.version): version for version in found if FORMAT in version.tags}
        return cls(name, known, held, versions.moves_of(found, held))

    def moves_of(self, alias: str) -> list[Move]:
        return [move for move in self.moves if move.alias == alias]

    def latest_move(self, number: int) -> Move | None:
        """The last move that gave the version an alias, or took the champion's from it."""
        for move in reversed(self.moves):
            if move.version == number or (move.alias, move.previous) == (CHAMPION, number):
                return move
        return None

    def deciding_run(self, number: int) -> str | None:
        """The run that last promoted the version, or else the one that last held it back."""
        moves = [*self.moves_of(CHALLENGER), *self.moves_of(CHAMPION)]
        return next((m.run_id for m in reversed(moves) if m.version == number and m.run_id), None)

    def state(self, number: int, run_id: str = "") -> str:
        """A version's state and its cause. It changes only with what happens to that version.

        The first 32 characters, which MLflow's table of versions shows, hold no user's text. On a
        page of the run ``run_id``, that run's own reasons follow anyway, and are left out.
        """
        version = self.known.get(number)
        if self.held.get(CHAMPION) == number:
            return self._as_champion(number, run_id)
        if version is None:
            return "Deleted from the registry, or not made by clickmill."
        state = self._since_serving(version) or self._without_serving(number, run_id)
        if versions.FREED in version.tags:
            state += " Retention has freed its files, so it can no longer serve."
        return state

    def _as_champion(self, number: int, run_id: str) -> str:
        last = next(reversed(self.moves_of(CHAMPION)), None)
        if last is None or last.version != number or last.user is None:
            return "Champion, by a move that was made outside clickmill."
        if last.rollback:
            cause = f"Version {last.previous} was rolled back {_by(last, run_id)}"
            return f"Champion again since {_when(last)}. {cause}"
        return f"Champion since {_when(last)}. It was promoted {_by(last, run_id)}"

    def _since_serving(self, version: ModelVersion) -> str | None:
        number = int(version.version)
        moves = [m for m in self.moves_of(CHAMPION) if number in (m.version, m.previous)]
        if not moves:
            return None
        if (last := moves[-1]).version == number or last.user is None:
            state = "Former champion, replaced by a move outside clickmill."
        elif last.rollback:
            state = f"Rolled back on {_when(last)} {_by(last)}"
            state += f" Version {last.version} took its place."
        else:
            state = f"Replaced by version {last.version} as the champion on {_when(last)}."
        if self.held.get(CHALLENGER) == number:
            state += " It is the challenger, as a later run held it back."
        return state

    def _without_serving(self, number: int, run_id: str) -> str:
        moves = [m for m in self.moves_of(CHALLENGER) if m.version == number and m.user]
        is_challenger = self.held.get(CHALLENGER) == number
        if not moves:
            if is_challenger:
                return "Challenger, by a move that was made outside clickmill."
            return "Never the champion. No run has put it forward, and nobody has chosen it."
        when, by = _when(moves[-1]), _by(moves[-1], run_id)
        if is_challenger:
            return f"Challenger since {when}, and not serving. It was held back {by}"
        return f"Held back on {when} {by} It is no longer the challenger."


def _by(move: Move, run_id: str = "") -> str:
    """Who made a move, and why."""
    if move.run_id == run_id:
        return "by this run."
    return f"by {'a run' if move.run_id else move.user}: {sentence(move.reason)}"


def _when(move: Move) -> str:
    return f"{datetime.fromtimestamp(move.time, UTC):%Y-%m-%d %H:%M} UTC"


def sentence(text: str, longest: int = _LONGEST_REASON) -> str:
    """The text on one line, cut to a length, and with a full stop."""
    text = " ".join(text.split()) or "no reason was given"
    if len(text) > longest:
        return text[:longest].rsplit(" ", 1)[0] + " …"
    return text if text.endswith((".", "!", "?")) else f"{text}."
