"""The Prefect events that automations can act on."""

from typing import Any

from prefect.events import emit_event

FORMAT_VERSION = 1


def notify(event: str, name: str, message: str, **details: Any) -> None:
    """Emit ``clickmill.<event>`` about the model of that name."""
    emit_event(
        f"clickmill.{event}",
        resource={"prefect.resource.id": f"clickmill.model.{name}", "prefect.resource.name": name},
        payload={"format_version": FORMAT_VERSION, "name": name, "message": message, **details},
    )
