"""The scorer: from a table of raw values to a model's scores.

Training's readers convert values with this package too, and every export carries a copy of it. So
it imports nothing else of clickmill, its own imports are relative, and it needs only numpy and
pyarrow until a model is loaded.
"""
