"""The checkpoint format: a JSON index and safetensors files, so nothing is unpickled."""
