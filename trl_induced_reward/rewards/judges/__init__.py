"""Rewards that grade a completion: classifiers, references and a regression."""
