"""Storage. Each kind of input is a source of unlabelled numbers, read in parts."""
