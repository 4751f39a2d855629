"""The cross entropy over a vocabulary, from logits or from the output layer's input."""
