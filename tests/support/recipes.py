"""Flags that make each recipe a run of two tiny epochs. An odd batch gives two ranks uneven slices."""

TINY = ["--epochs", "2", "--epoch-steps", "3", "--batch-size", "5", "--width", "8"]
SHORT = {
    "image": [*TINY, "--depth", "1", "--augmented", "0.5", "--mixup", "0.5", "--cutmix", "0.5", "--dropout", "0.1"],
    "pointcloud": [*TINY, "--points", "16", "--patches", "8", "--views", "2"],
    "noisy-labels": TINY,
    "neural-process": [*TINY, "--horizon", "4"],
    "neural-ode": [*TINY, "--rtol", "0.1", "--atol", "0.1"],
}
