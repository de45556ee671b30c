"""Raw click logs in; a registered, quantized click-through-rate model out."""

__version__ = "0.1.0"
