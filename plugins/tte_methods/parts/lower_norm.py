import tte_registry as tte


class LowerNormMethod(tte.Method):
    """SAR's set-up, which DeYO and ReCAP took over: the upper layers stay frozen."""

    @tte.hookimpl
    def tte_parameters(self, layers: tte.Layers) -> tuple[str, ...]:
        return layers.lower_norm

    @tte.hookimpl
    def tte_optimizer(self) -> tte.SGD:
        return tte.SGD(double_at_batch_one=True)
