"""How hooks are declared, what they may answer, and how options reach a method."""

import pytest
import torch

import tte_registry as tte
from tests.support.models import mlp, randn


class Entropy(tte.Method):
    @tte.hookimpl
    def tte_loss(self, step):
        return step.entropy


def mine(**members):
    return type("Mine", (Entropy,), members)


def first_step(method, **options):
    adapter = tte.adapt(mlp(), method, ensemble=False, **options)
    adapter(randn(4, 8))
    return adapter


def generator(self, step):
    return (yield)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"tte_selct": tte.hookimpl(lambda self: None)}, "Mine .* unknown hook 'tte_selct'"),
        ({"a": tte.hookimpl(lambda self: None, specname="select")}, "unknown hook 'select'"),
        ({"tte_loss": lambda self, step: None}, "Mine.tte_loss would never run"),
        ({"tte_selct": lambda self, step: None}, "Mine.tte_selct would never run"),
        ({"tte_loss": tte.hookimpl(lambda self, step=None: None)}, "tte_loss: the argument 'step'"),
        ({"tte_loss": tte.hookimpl(lambda self, *, step: None)}, "tte_loss: the argument 'step'"),
        ({"tte_loss": tte.hookimpl(lambda self, batch: None)}, "'Mine' .*'tte_loss'.*'batch'"),
        ({"tte_loss": tte.hookimpl(generator, wrapper=True)}, "Mine.tte_loss is a wrapper"),
        ({"__init__": lambda self: None}, r"Mine must call super\(\).__init__\(\)"),
    ],
)
def test_a_mistaken_declaration_is_refused_by_name(members, message):
    with pytest.raises(tte.TTEError, match=message):
        tte.adapt(mlp(), mine(**members))


LOSS = "a float tensor of shape [4], with a gradient"


@pytest.mark.parametrize(
    ("hook", "answer", "expected", "found"),
    [
        ("tte_loss", lambda s: s.entropy.mean(), LOSS, "float32 []"),
        ("tte_loss", lambda s: s.entropy[:, None], LOSS, "float32 [4, 1]"),
        ("tte_loss", lambda s: s.entropy.detach(), LOSS, "a tensor with no gradient"),
        ("tte_loss", lambda s: 0.5, LOSS, "float"),
        ("tte_entropy", lambda s: s.logits, LOSS, "float32 [4, 10]"),
        ("tte_select", lambda s: s.entropy, "a bool tensor of shape [4]", "float32 [4]"),
        ("tte_select", lambda s: True, "a bool tensor of shape [4]", "bool"),
        ("tte_weight", lambda s: s.valid, "a float tensor of shape [4]", "bool [4]"),
        ("tte_predict", lambda s: s.entropy, "a float tensor of shape [4, 10]", "float32 [4]"),
        ("tte_reset", lambda s: s.valid, "a bool tensor of shape []", "bool [4]"),
        ("tte_step", lambda s: None, "a float tensor of shape [4, 10]", "None"),
        (
            "tte_batch_loss",
            lambda s: s.entropy,
            "a float tensor of shape [], with a gradient",
            "float32 [4]",
        ),
    ],
)
def test_a_wrong_answer_names_the_plugin_and_the_hook(hook, answer, expected, found):
    method = mine(**{hook: tte.hookimpl(lambda self, step: answer(step))})
    with pytest.raises(tte.TTEError) as refusal:
        first_step(method)
    assert str(refusal.value) == f"Mine.{hook} must return {expected}, but returned {found}"


def test_in_a_combination_the_part_that_errs_is_named():
    method = mine(tte_weight=tte.hookimpl(lambda self: torch.ones(())))
    with pytest.raises(tte.TTEError, match=r"^Mine\.tte_weight must"):
        first_step(["tent", method])


@pytest.mark.parametrize(
    ("hook", "answer", "message"),
    [
        ("tte_statistics", 2, "Mine.tte_statistics must be a number from 0 to 1"),
        ("tte_parameters", "1.weight", "Mine.tte_parameters must return a sequence of names"),
        ("tte_parameters", {"1.weight": -1}, "'1.weight' in Mine.tte_parameters must be a number"),
        ("tte_optimizer", "adam", "Mine.tte_optimizer must return a tte.SGD or a tte.Adam"),
    ],
)
def test_a_wrong_setting_is_refused(hook, answer, message):
    with pytest.raises(tte.TTEError, match=message):
        first_step(mine(**{hook: tte.hookimpl(lambda self: answer)}))


def test_a_parameter_learns_at_its_multiple_of_the_rate():
    def moved(answer):
        adapter = first_step(mine(tte_parameters=tte.hookimpl(lambda self: answer)), lr=0.1)
        learnt, source = adapter.export()[1], mlp()[1]
        return learnt.weight - source.weight, learnt.bias - source.bias

    scale, shift = moved(["1.weight", "1.bias"])

    assert shift.abs().max() > 1e-3
    torch.testing.assert_close(moved({"1.weight": 1, "1.bias": 3}), (scale, 3 * shift))


def test_hooks_run_in_the_order_of_definition():
    calls = []

    def select(label, **marks):
        return tte.hookimpl(lambda self: calls.append(label), specname="tte_select", **marks)

    base = mine(z=select("z"), last=select("last", trylast=True), a=select("a"))
    child = type("Child", (base,), {"b": select("b"), "z": select("new z")})
    other = type("Other", (tte.Method,), {"c": select("c"), "d": select("first", tryfirst=True)})
    first_step([child, other])
    assert calls == ["first", "new z", "a", "b", "c", "last"]


def test_a_hook_may_be_decorated_static_or_dropped():
    class Picky(Entropy):
        @tte.hookimpl
        @torch.no_grad()
        def tte_select(self, step):
            return torch.arange(4) < 3

        @staticmethod
        @tte.hookimpl(specname="tte_select")
        def tte_select_late(step):
            return torch.arange(4) > 0

    class Lenient(Picky):
        tte_select = None

    assert first_step(Picky).stats.selected_samples == 2
    assert first_step(Lenient).stats.selected_samples == 3


class Needy(Entropy):
    def __init__(self, scale, margin=1):
        super().__init__()
        self.scale, self.margin = scale, margin


class Heir(Needy):
    def __init__(self, extra=2, **options):
        super().__init__(scale=5, **options)


class Easy(tte.Method):
    def __init__(self, scale=3):
        super().__init__()


def test_options_of_a_base_pass_through_keywords():
    assert tte.method_options(Heir) == {"extra": 2, "margin": 1}
    assert first_step(Heir, margin=7).settings["options"] == {"extra": 2, "margin": 7}


@pytest.mark.parametrize("method", [Needy, [Needy, Easy], [Easy, Needy]])
def test_a_required_option_is_asked_for(method):
    with pytest.raises(tte.TTEError, match=r"^Needy needs the option 'scale'$"):
        first_step(method)
    assert first_step(method, scale=4).settings["options"]["scale"] == 4


def test_an_unknown_option_lists_the_known_ones():
    with pytest.raises(tte.TTEError, match="'scal' for Needy; choose from scale, margin"):
        first_step(Needy, scal=1)


def test_a_method_is_known_twice_under_any_name():
    from tte_methods.tent import Tent

    with pytest.raises(tte.TTEError, match="tent appears twice"):
        first_step(["tent", Tent()])


def test_a_host_joins_only_where_no_part_has_a_loss():
    guest = type("Guest", (tte.Method,), {"host": Entropy})
    assert first_step(guest).settings["method"] == "entropy+Guest"
    assert first_step(["tent", guest]).settings["method"] == "tent+Guest"
