"""What `python -m pytriton_ops` runs: every entry of `operations/table.py`, on every backend."""
