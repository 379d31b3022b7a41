"""The tests and a short benchmark on a GPU, written to one file as they run."""
