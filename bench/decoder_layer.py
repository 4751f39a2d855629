"""One whole decoder layer of a Hugging Face model: stock, after `patch`, and with Liger's kernels.

Launches, traffic and peak memory are counted on the simulator. On a GPU the layer is timed instead.
"""

from bench.whole_step import main

if __name__ == "__main__":
    main("decoder_layer", __doc__, simulated_tokens=256)
