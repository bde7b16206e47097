"""Atomic writes, locks, parallel work and console output."""
