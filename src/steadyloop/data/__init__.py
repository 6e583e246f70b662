"""Batches whose order and augmentation follow from a key and a position, so that a resume is a seek."""
