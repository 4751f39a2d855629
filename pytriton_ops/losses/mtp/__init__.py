"""The targets and the loss of multi-token prediction (MTP)."""
