"""Exchanging models with scikit-learn, JAX, other devices, other ranks and files."""
