"""Rewards that grade a whole completion: a judge, a classifier, a metric against references, and a regression."""
