"""Counters and cuts."""
