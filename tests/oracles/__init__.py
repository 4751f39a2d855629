"""What only the tests compare with: FP8 recipes in plain torch, and a stand-in for TE's binding."""
