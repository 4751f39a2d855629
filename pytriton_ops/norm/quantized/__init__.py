"""RMSNorm whose output is FP8, in the layouts of Transformer Engine's four recipes."""
