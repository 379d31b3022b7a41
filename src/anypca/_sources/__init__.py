"""Storage. Each kind of input becomes a `Source` of numbers without labels.

Start at opening.py, which picks the kind, and base.py, which all kinds share.
"""
