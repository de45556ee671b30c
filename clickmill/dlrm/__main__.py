"""``python -m clickmill.dlrm FLAGS``, which also works under torchrun and TorchX's ``dist.ddp``."""

import sys

from clickmill.dlrm.torchrun import become

if __name__ == "__main__":
    become("dlrm", sys.argv[1:])
