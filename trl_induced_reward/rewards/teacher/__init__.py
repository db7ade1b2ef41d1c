"""Rewards induced from a language model's logits, in the policy's vocabulary or another."""
