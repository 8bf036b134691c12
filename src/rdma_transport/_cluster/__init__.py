"""Finds the other members and sets links up. Moving data is the core's work."""
