"""Decides which nodes become a region, and why others do not."""
