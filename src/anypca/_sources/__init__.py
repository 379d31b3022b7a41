"""One file for each kind of input, and the gate that tells them apart."""
