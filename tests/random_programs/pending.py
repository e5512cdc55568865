"""Which of a rank's arrays may still be in use, going only by what BPCM promises."""

from dataclasses import dataclass

from tests.random_programs.program import Step, View


@dataclass(eq=False)
class Use:
    """One array of one step. A step may be several operations, so each array ends by itself."""

    step: Step
    view: View
    writes: bool
    #: The uses that must end before this one can.
    after: list["Use"]


class Pending:
    def __init__(self, rank, trusts_barriers):
        self._rank, self._trusts_barriers = rank, trusts_barriers
        self.uses = []
        #: By the number of a step that has not been waited for: the uses that end with it.
        self.steps = {}

    def conflicts(self, view, writes=True):
        return [use for use in self.uses if (writes or use.writes) and use.view.overlaps(view)]

    def start(self, step):
        uses = [Use(step, *use, self.conflicts(*use)) for use in step.uses(self._rank)]
        self.uses += uses
        if step.form.name == "barrier" and self._trusts_barriers:
            uses = [u for u in self.uses if u.step.group == step.group and u.step.is_collective]
        self.steps[step.number] = uses

    def finish(self, number):
        """Returns the uses that are now known to have ended, and were not before."""
        ended, implied = [], list(self.steps.pop(number))
        while implied:
            if (use := implied.pop()) in self.uses:
                self.uses.remove(use)
                ended.append(use)
                implied += use.after
        return ended
