"""The sharded back end: tables on TorchRec and FBGEMM, over any number of ranks."""
