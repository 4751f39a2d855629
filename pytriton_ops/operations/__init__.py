"""The table of operations, which the self-check, the benchmark and the composition tests read.

A new operation adds one entry to `table.py`. Nothing here is public.
"""
