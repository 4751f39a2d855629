"""A language model's output layer and mean cross entropy: stock, ours, TE's and Liger's.

Launches, traffic and peak memory are counted on the simulator. On a GPU the head is timed instead.
"""

from bench.whole_step import main

if __name__ == "__main__":
    main("head", __doc__, simulated_tokens=512)
