"""A controller that penalises one token more and more, for as long as the policy gives it too much probability."""

from trl_induced_reward import Controller


class TokenBudget(Controller):
    def __init__(self, token, budget):
        self.token, self.budget, self.penalty = token, budget, 0.0

    def measure(self, advantages, chunk):
        return {"budget/probability": chunk.log_probs[:, self.token].exp()}

    def shape(self, advantages, chunk):
        shaped = advantages.clone()
        shaped[:, self.token] -= self.penalty
        return shaped

    def observe(self, report):
        if "budget/probability" in report.metrics:
            self.penalty += report.metrics["budget/probability"] > self.budget
        return {"budget/penalty": self.penalty}

    def state_dict(self):
        return {"penalty": self.penalty}
