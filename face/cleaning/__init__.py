"""Cleaning a set of people, for clean.py."""
