"""TRL's reward functions and dense rewards, as the trainers call them."""
