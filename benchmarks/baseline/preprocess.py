"""Raw files to NumPy files with contiguous ids, by TorchRec's two converters."""

import contextlib
import io
from pathlib import Path

from benchmarks.workload import MIN_COUNT, Workload
from clickmill import fbgemm


def preprocess(workload: Workload, folder: Path) -> None:
    fbgemm.prepare()
    from torchrec.datasets.scripts import contiguous_preproc_criteo, npy_preproc_criteo

    folder.mkdir(parents=True)
    threshold = f"--frequency_threshold={MIN_COUNT}"
    with contextlib.redirect_stdout(io.StringIO()):
        npy_preproc_criteo.main([f"--input_dir={workload.logs}", f"--output_dir={folder}"])
        contiguous_preproc_criteo.main(
            [f"--input_dir={folder}", f"--output_dir={folder}", threshold]
        )
