"""What `python -m pytriton_ops` runs. A new operation adds one entry to `operations.py`."""
