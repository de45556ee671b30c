"""``python -m clickmill_cli``, which ``clickmill.run`` starts."""

from clickmill_cli import main

main()
