"""Runs, sweeps, the paper's presets and analysis, and reports."""
