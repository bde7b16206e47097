"""The paper's experiments: cross-validation jobs and their tables."""
