"""Everything that depends on the array library or the device, one topic to a module.

The solver is written against the Array API standard alone. This package supplies what
the standard lacks, and works around each library's faults.
"""
