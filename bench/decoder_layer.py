"""One whole decoder layer of a Hugging Face model, before and after `patch`, eager and compiled.

Launches and traffic are counted on the simulator. On a GPU the layer is timed instead.
"""

import argparse

import gpusim


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.decoder_layer", description=__doc__)
    parser.add_argument("--tokens", type=int, help="by default 4096, or 256 on the simulator")
    tokens = parser.parse_args().tokens
    if tokens is not None and tokens < 1:
        parser.error(f"--tokens is {tokens}; expected at least 1")

    gpusim.install_if_no_gpu()  # before torch is imported
    from bench.measure.decoder_layer import table

    for line in table(tokens or (256 if gpusim.is_active() else 4096)):
        print(line, flush=True)


if __name__ == "__main__":
    main()
