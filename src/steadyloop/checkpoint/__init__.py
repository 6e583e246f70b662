"""Checkpoints: state copied to host memory, written as safetensors and JSON, and committed atomically."""
