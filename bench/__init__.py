"""Benchmarks of Tickwell beside its peers. `python3 -m bench --help` says how to run them."""
