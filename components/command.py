"""The TorchX app that runs one ``clickmill`` command."""

import os
import shutil
import sys
from collections.abc import Sequence

from torchx import specs


def command_app(
    command: str,
    args: Sequence[str],
    resource: specs.Resource,
    image: str | None,
    env: dict[str, str] | None,
    mounts: list[str] | None,
) -> specs.AppDef:
    # The environment need not be activated, nor have its programs on the job's PATH.
    here = shutil.which("clickmill", path=os.path.dirname(sys.executable))
    role = specs.Role(
        name=command,
        image=image or sys.prefix,
        entrypoint="clickmill" if image or not here else here,
        args=[command, *map(plain, args)],
        env={name: plain(value) for name, value in (env or {}).items()},
        resource=resource,
        mounts=specs.parse_mounts(mounts) if mounts else [],
    )
    return specs.AppDef(name=f"clickmill-{command}", roles=[role])


def plain(text: str) -> str:
    """TorchX expands ${macros} in arguments and variables; a doubled dollar sign is a plain one."""
    return text.replace("$", "$$")
