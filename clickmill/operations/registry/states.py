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

    def deciding_run(self, number: int) -> str | None:
        """The run that last promoted the version, or else the one that last held it back."""
        moves = [*self.moves_of(CHALLENGER), *self.moves_of(CHAMPION)]
        return next((m.run_id for m in reversed(moves) if m.version == number and m.run_id), None)

    def state(self, number: int) -> str:
        """A version's state and its cause. It changes only with what happens to that version.

        The first 32 characters, which MLflow's table of versions shows, hold no user's text.
        """
        version = self.known.get(number)
        if self.held.get(CHAMPION) == number:
            return self._as_champion(number)
        if version is None:
            return "Deleted from the registry, or not made by clickmill."
        state = self._since_serving(version) or self._without_serving(number)
        if versions.FREED in version.tags:
            state += " Retention has freed its files, so it can no longer serve."
        return state

    def _as_champion(self, number: int) -> str:
        last = next(reversed(self.moves_of(CHAMPION)), None)
        if last is None or last.version != number or last.user is None:
            return "Champion, by a move that was made outside clickmill."
        return f"Champion {'again ' if last.rollback else ''}since {_when(last)}. {_cause(last)}"

    def _since_serving(self, version: ModelVersion) -> str | None:
        number = int(version.version)
        moves = [m for m in self.moves_of(CHAMPION) if number in (m.version, m.previous)]
        if not moves:
            return None
        if (last := moves[-1]).version == number or last.user is None:
            state = "Former champion, replaced by a move outside clickmill."
        elif last.rollback:
            state = f"Rolled back on {_when(last)} by {last.user}: {sentence(last.reason)}"
            state += f" Version {last.version} took its place."
        else:
            state = f"Replaced by version {last.version} as the champion on {_when(last)}."
        if self.held.get(CHALLENGER) == number:
            state += " It is the challenger, as a later run held it back."
        return state

    def _without_serving(self, number: int) -> str:
        moves = [m for m in self.moves_of(CHALLENGER) if m.version == number and m.user]
        is_challenger = self.held.get(CHALLENGER) == number
        if not moves:
            if is_challenger:
                return "Challenger, by a move that was made outside clickmill."
            return "Never the champion. No run has put it forward, and nobody has chosen it."
        reason = sentence(moves[-1].reason)
        if is_challenger:
            return f"Challenger since {_when(moves[-1])}. It was held back: {reason}"
        return f"Held back on {_when(moves[-1])}, and no longer the challenger: {reason}"


def _cause(move: Move) -> str:
    """Who made a version the champion, and why."""
    if move.rollback:
        return f"Version {move.previous} was rolled back by {move.user}: {sentence(move.reason)}"
    return f"It was promoted by {'a run' if move.run_id else move.user}: {sentence(move.reason)}"


def _when(move: Move) -> str:
    return f"{datetime.fromtimestamp(move.time, UTC):%Y-%m-%d %H:%M} UTC"


def sentence(text: str, longest: int = _LONGEST_REASON) -> str:
    """The text on one line, cut to a length, and with a full stop."""
    text = " ".join(text.split()) or "no reason was given"
    if len(text) > longest:
        return f"{text[:longest]}…"
    return text if text.endswith((".", "!", "?")) else f"{text}."
