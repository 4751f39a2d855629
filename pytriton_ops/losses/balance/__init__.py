"""The balance loss from scores and counts that the caller already has."""
