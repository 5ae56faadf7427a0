import tte_registry as tte


class Confident(tte.Method):
    """Entropy minimisation on confident samples."""

    def __init__(self, threshold: float = 0.9) -> None:
        super().__init__()
        self.threshold = threshold

    @tte.hookimpl
    def tte_select(self, step: tte.Step):  # bool [B]; several answers are ANDed
        return step.probs.amax(1) > self.threshold

    @tte.hookimpl
    def tte_loss(self, step: tte.Step):  # float [B]; several answers are summed
        return step.entropy


@tte.hookimpl
def tte_register_methods():
    return {"confident": Confident}
