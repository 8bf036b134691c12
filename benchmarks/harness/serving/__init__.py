"""The cases and the contenders of benchmarks/serving.py."""
