"""Reset, save, resume and export; threads, and exceptions in the middle of a step."""

import json
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import tte_registry as tte
from tests.support.models import assert_same_state, golden_images, golden_model, mlp, randn, run
from tte_registry.engine.tte import constants

pytestmark = pytest.mark.usefixtures("trusting")


def adapter_for(method="sar", network="gn", **settings):
    return tte.adapt(golden_model(network), method, **{"lr": 0.01, **settings})


@pytest.mark.parametrize("network", ["vit", "bn"])
@pytest.mark.parametrize("method", ["tent", "sar", "deyo"])
def test_a_reset_adapter_equals_a_fresh_one(method, network):
    used, fresh = adapter_for(method, network), adapter_for(method, network)
    run(used, golden_images()[5:])
    used.reset()
    assert torch.equal(run(used, golden_images()[:5]), run(fresh, golden_images()[:5]))
    assert_same_state(used, fresh)


RESUME = """
import sys
from safetensors.torch import save_file
from tests.support.models import golden_images, run
from tests.engine.test_state import adapter_for
from tte_registry.engine.tte import constants
constants.TRUST = constants.Ramp(*map(float, sys.argv[2:]))
adapter = adapter_for("sar+deyo", seed=99)
adapter.load(sys.argv[1])
save_file({"logits": run(adapter, golden_images()[5:])}, sys.argv[1])
"""


def test_another_process_continues_exactly(tmp_path):
    adapter, path = adapter_for("sar+deyo", seed=3), tmp_path / "new folder" / "state"
    run(adapter, golden_images()[:5])
    adapter.save(path)
    resume = [sys.executable, "-c", RESUME, path, *map(str, constants.TRUST)]
    subprocess.run(resume, check=True, cwd=Path(__file__).parents[2])
    assert torch.equal(load_file(path)["logits"], run(adapter, golden_images()[5:]))


def test_the_seed_decides_the_draws():
    adapters = [adapter_for("deyo", seed=seed) for seed in (0, 0, 1)]
    runs = [run(adapter, golden_images()[:3]) for adapter in adapters]
    assert torch.equal(runs[0], runs[1])
    assert not torch.equal(runs[0], runs[2])


def test_a_state_from_before_any_batch_loads():
    used, fresh = adapter_for(), adapter_for()
    run(used, golden_images()[:2])
    used.load_state_dict(fresh.state_dict())
    assert torch.equal(run(used, golden_images()[:2]), run(fresh, golden_images()[:2]))


def test_a_state_dict_is_a_copy():
    adapter = adapter_for()
    adapter(golden_images()[0])
    state = adapter.state_dict()
    expected = run(adapter, golden_images()[1:3])
    adapter.load_state_dict(state)
    assert torch.equal(run(adapter, golden_images()[1:3]), expected)


def rewrite(path, change):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors, header = load_file(path), json.loads(metadata["header"])
    change(tensors, header)
    save_file(tensors, path, metadata | {"header": json.dumps(header)})


def saved_by(other):
    def spoil(path):
        adapter = other()
        adapter(golden_images()[0])
        adapter.save(path)

    return spoil


def other_weights():
    model = golden_model("gn")
    model.fc.weight.data[0, 0] += 1
    return tte.adapt(model, "sar")


SPOILT = {
    "whole safetensors": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "as a whole": lambda path: path.write_bytes(pickle.dumps({"weights": [1.0]})),
    "cannot read": lambda path: path.unlink(),
    "not an adapter state": lambda path: save_file({"weights": torch.ones(3)}, path),
    "format version 3": lambda path: rewrite(path, lambda t, h: h.update(version=3)),
    "differ in their entries": lambda path: rewrite(path, lambda t, h: t.pop("ensemble.bias")),
    "'ensemble.bias' is": lambda p: rewrite(p, lambda t, h: t.update({"ensemble.bias": randn(3)})),
    "not finite": lambda path: rewrite(path, lambda t, h: t["optimizer.velocity"].fill_(torch.nan)),
    "another method: it has deyo": saved_by(lambda: adapter_for("deyo")),
    "another method: it has sar,": saved_by(lambda: adapter_for(ensemble=False)),
    "another model": saved_by(other_weights),
    "another set of adapted": saved_by(lambda: adapter_for(parameters="fc")),
    "another set of classes": saved_by(lambda: adapter_for(classes=range(19, -1, -1))),
}


@pytest.mark.parametrize("message", SPOILT)
def test_a_bad_file_is_refused_and_changes_nothing(message, tmp_path):
    adapter, path = adapter_for(), tmp_path / "state.safetensors"
    adapter(golden_images()[0])
    adapter.save(path)
    SPOILT[message](path)
    adapter(golden_images()[1])
    before = adapter.state_dict()
    with pytest.raises(tte.TTEError, match=message) as error:
        adapter.load(path)
    assert str(path) in str(error.value)
    assert_same_state(adapter, before)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    adapter, path = adapter_for(), tmp_path / "state"
    adapter.save(path)
    old = path.read_bytes()
    adapter(golden_images()[0])

    def full_disk(descriptor):
        raise OSError("no space left")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        adapter.save(path)
    assert path.read_bytes() == old
    assert list(tmp_path.iterdir()) == [path]


def test_export_is_a_plain_model_that_predicts_alike():
    model, images = golden_model("vit"), golden_images()
    adapter = tte.adapt(model, "tent", lr=0.05, ensemble=tte.Ensemble.paper(ramp_samples=40))
    run(adapter, images[:4])
    exported = pickle.loads(pickle.dumps(adapter.export()))
    assert type(exported) is type(model)
    torch.testing.assert_close(exported(images[4]), adapter.predict(images[4]), atol=1e-5, rtol=0)
    assert not torch.allclose(exported(images[4]), model(images[4]), atol=1e-2)
    assert not torch.allclose(exported(images[4]), adapter.export("adapter")(images[4]), atol=1e-2)


def test_export_keeps_the_batch_statistics_that_were_in_use():
    model, inputs = mlp(norm=torch.nn.BatchNorm1d), 3 * randn(64, 8) + 2
    adapter = tte.adapt(model, "tent", lr=0.0, ensemble=False, norm_stats="batch")
    logits = run(adapter, inputs.expand(120, -1, -1))[-1]
    torch.testing.assert_close(adapter.export()(inputs), logits, atol=1e-3, rtol=0)


class Fails(tte.Method):
    """Raises after the optimizer's step, having changed one buffer and replaced another."""

    def __init__(self):
        super().__init__()
        self.error = None
        self.register_buffer("changed", torch.zeros(()))
        self.register_buffer("replaced", torch.zeros(()))

    @tte.hookimpl
    def tte_update(self):
        self.changed += 1
        self.replaced = self.replaced + 1
        if self.error:
            raise self.error


@pytest.mark.parametrize("execution", ["compacted", "masked"])
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_exception_leaves_the_state_as_before_the_step(error, execution):
    method, images = Fails(), golden_images()
    adapter, unbroken = (adapter_for(["tent", m], execution=execution) for m in (method, Fails()))
    adapter(images[0])
    method.error = error
    with pytest.raises(error):
        adapter(images[1])
    method.error = None

    assert torch.equal(run(adapter, images[1:3]), run(unbroken, images[:3])[1:])
    assert_same_state(adapter, unbroken)
    assert method.changed == method.replaced == 3
    adapter.reset()
    assert method.changed == method.replaced == 0


def test_a_set_up_that_was_interrupted_leaves_no_forward_hook_behind():
    interruptions = [KeyboardInterrupt()]

    class Doubles(tte.Method):
        @tte.hookimpl
        def tte_setup(self, setup):
            setup.model.register_forward_hook(lambda module, args, logits: 2 * logits)
            if interruptions:
                raise interruptions.pop()

    adapter, batch = tte.adapt(mlp(), Doubles()), randn(4, 8)
    with pytest.raises(KeyboardInterrupt):
        adapter(batch)
    torch.testing.assert_close(adapter(batch), 2 * mlp()(batch))


def test_an_instance_with_state_serves_one_adapter():
    method = Fails()
    adapter_for(["tent", method])(golden_images()[0])
    with pytest.raises(tte.TTEError, match="holds the state of another adapter"):
        adapter_for(["tent", method])


def test_threads_take_turns():
    threaded, serial = adapter_for("deyo"), adapter_for("deyo")
    batches = golden_images()[:1].expand(16, -1, -1, -1, -1)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(threaded, batches))
    run(serial, batches)
    assert_same_state(threaded, serial)


def test_a_hook_cannot_call_its_own_adapter():
    class Reenters(tte.Method):
        @tte.hookimpl
        def tte_update(self, step):
            adapter.predict(step.inputs)

    adapter = adapter_for(["tent", Reenters()])
    with pytest.raises(tte.TTEError, match="cannot call its own adapter"):
        adapter(golden_images()[0])
    assert not adapter.state_dict()["optimizer.velocity"].any()
