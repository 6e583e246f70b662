"""Support code for a PyTorch training loop that you own."""
