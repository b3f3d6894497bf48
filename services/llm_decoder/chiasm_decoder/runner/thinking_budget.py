"""Enforces a thinking budget: once it is spent, the tokens that end the reasoning block are forced.

The state depends only on the answer's tokens, so a replay on another decoder and a verified draft are cut
at the same place.
"""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from chiasm_core.protocol.messages import ThinkingBudget


class ThinkingState(NamedTuple):
    phase: Literal["start", "thinking", "answering"] = "start"
    num_spent: int = 0  # tokens inside reasoning blocks, without the markers
    num_forced: int = 0  # of the budget's `message`

    @classmethod
    def initial(cls, budget: ThinkingBudget) -> "ThinkingState":
        return cls("thinking" if budget.begun else "start")

    def after(self, budget: ThinkingBudget, tokens: Iterable[int]) -> "ThinkingState":
        """Follows the same rules for opening and closing a block as the gateway's ReasoningParser."""
        phase, num_spent, num_forced = self
        for token in tokens:
            if phase != "thinking":
                if token == budget.opener and (phase == "start" or budget.reopens):
                    phase = "thinking"
                elif token not in budget.blanks:
                    phase = "answering"
            elif token in budget.closers:
                phase = "answering"
            else:
                num_forced += num_spent >= budget.tokens and [token] == budget.message[num_forced:][:1]
                num_spent += 1
        return ThinkingState(phase, num_spent, num_forced)

    def forced_token(self, budget: ThinkingBudget) -> int | None:
        if self.phase != "thinking" or self.num_spent < budget.tokens:
            return None
        return [*budget.message, budget.closers[0]][self.num_forced]
