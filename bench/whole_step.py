"""The command line that `bench.decoder_layer` and `bench.head` share."""

import argparse
import importlib

import gpusim


def main(part: str, description: str | None, simulated_tokens: int) -> None:
    """`part` names the command, and its module in `bench.measure`."""
    parser = argparse.ArgumentParser(prog=f"python -m bench.{part}", description=description)
    parser.add_argument(
        "--tokens", type=int, help=f"by default 4096, or {simulated_tokens} on the simulator"
    )
    tokens = parser.parse_args().tokens
    if tokens is not None and tokens < 1:
        parser.error(f"--tokens is {tokens}; expected at least 1")

    # Before torch is imported. Peak memory is read from its allocator.
    simulated = gpusim.install_if_no_gpu(caching_allocator=True)
    table = importlib.import_module(f"bench.measure.{part}").table
    for line in table(tokens or (simulated_tokens if simulated else 4096)):
        print(line, flush=True)
