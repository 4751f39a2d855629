"""What works on modules and models: the RMSNorm module, swapping it in, and its gradients."""
