"""The demo's text. It is fixed, so that the demo's losses change only with the code."""

TEXT = """\
A language model reads a text one token at a time, and at each place it guesses the token that
comes next. Training compares the guess with the text, and moves every weight a little in the
direction that would have made the guess better. The model is a stack of layers. Each layer reads
the stream of values that the layers before it have written, and adds a result of its own.

Left alone, the values in that stream grow from layer to layer. So each layer first divides its
input by the root of the mean of its squares, and then multiplies each column by a weight. That is
the norm. It has little arithmetic in it, and nearly all of its time goes to reading the rows from
memory and writing them back. A kernel that reads each row once is as good as a kernel can be.

The backward pass has more to do. It gives the gradient of each row, which depends on that row
alone, and the gradient of the weight, which is a sum over all the rows. A sum of floats depends on
the order of its terms, so two correct programs may differ in the last bit. The way to tell a
rounding from a mistake is to compute the same thing with more bits, and to compare.
"""
