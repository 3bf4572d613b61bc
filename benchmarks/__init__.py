"""Times the losses beside their floor and their peers: `python -m benchmarks --help`."""
