"""The balance loss and the z loss of a mixture-of-experts router, from its logits."""
