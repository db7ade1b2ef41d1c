"""Rewards from teachers, judges, demonstrations and rules, and the ways to combine them."""
