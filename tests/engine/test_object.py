"""An adapter is an ordinary Python object, and its export is an ordinary model."""

import copy
import os
import pickle
import signal
import sys
import threading
from contextlib import suppress

import onnxruntime
import pytest
import torch

import tte_registry as tte
from tests.support.models import assert_same_state, golden_images, golden_model, mlp, randn, run
from tte_methods.sar import SAR
from tte_registry import storage

pytestmark = pytest.mark.usefixtures("trusting")

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def through_pickle(value):
    return pickle.loads(pickle.dumps(value))


CASES = {
    "auto": lambda model: {},
    "instance": lambda model: {"method": SAR(entropy_margin=0.9), "ensemble": "paper"},
    "source data": lambda model: {"method": "eata", "source": golden_images("source_images")},
    "modules": lambda model: {
        "method": "tent",
        "parameters": iter([model.bn1]),
        "head": model.fc,
        "classes": iter(range(5)),
    },
    "background": lambda model: {"method": "tent", "background": True, "ensemble": "paper"},
}


@pytest.mark.parametrize("steps", [0, 5])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle])
def test_a_copy_continues_exactly_and_on_its_own(duplicate, case, steps):
    def continued(adapter, batches):
        return [(adapter(batch), adapter.flush())[0] for batch in batches]

    model, images = golden_model("bn"), golden_images() + 0.5
    adapter = tte.adapt(model, **CASES[case](model))
    adapter.lr = 0.003
    continued(adapter, images[:steps])
    twin = duplicate(adapter)
    expected = continued(adapter, images[5:])
    model.fc.weight.data.zero_()
    torch.testing.assert_close(continued(twin, images[5:]), expected, atol=0, rtol=0)
    assert_same_state(twin, adapter)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle])
def test_a_model_that_holds_its_own_adapter_can_be_copied(duplicate):
    model = mlp()
    model.adapter = tte.adapt(model, "tent")
    model.adapter(randn(4, 8))
    assert torch.equal(duplicate(model).adapter(randn(4, 8)), model.adapter(randn(4, 8)))


@needs_fork
def test_a_fork_while_another_thread_steps_gives_the_child_a_whole_state(forked):
    adapter, batch, stop = tte.adapt(mlp(), "t3a"), randn(64, 8), threading.Event()
    adapter(batch)

    def serve():
        while not stop.is_set():
            adapter(batch)

    def child():
        return adapter(batch).isfinite().all() and adapter.stats.samples == 64 * adapter.stats.steps

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        assert all(forked(child) for _ in range(5))
    finally:
        stop.set()
        thread.join()


@needs_fork
def test_killed_saves_leave_no_pile_of_drafts(forked, tmp_path, monkeypatch):
    adapter = tte.adapt(mlp(), "tent")
    adapter.save(tmp_path / "other")
    with monkeypatch.context() as patch:
        patch.setattr(storage.os, "fsync", lambda _: os.kill(os.getpid(), signal.SIGKILL))
        for _ in range(3):
            assert not forked(lambda: adapter.save(tmp_path / "state"))
    assert len(list(tmp_path.iterdir())) == 3, "the other file, and the last draft with its lock"
    adapter.save(tmp_path / "state")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["other", "state"]


class InterruptsAt:
    """Raises KeyboardInterrupt at the nth line that enters or leaves a context manager."""

    def __init__(self, countdown):
        self.countdown = countdown

    def __call__(self, frame, event, _):
        if frame.f_code.co_name not in ("__enter__", "__exit__"):
            return None
        self.countdown -= event == "line"
        if self.countdown == 0:
            self.countdown = -1
            raise KeyboardInterrupt
        return self


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_at_any_context_manager_leaves_the_thread_as_it_was():
    adapter = tte.adapt(mlp(norm=torch.nn.BatchNorm1d), "tent", norm_stats="batch")
    batch, tracer = randn(8, 8), sys.gettrace()
    adapter(batch)
    for countdown in range(1, 2000):
        with torch.autocast("cpu"):
            try:
                sys.settrace(InterruptsAt(countdown))
                adapter(batch)
                break
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(tracer)
            assert torch.is_autocast_enabled("cpu")
        assert torch.is_grad_enabled()
        assert torch._C._len_torch_function_stack() == 0
        assert adapter.stats.samples == 8 * adapter.stats.steps
    assert 20 < countdown < 1999


def test_an_interrupt_as_a_transaction_ends_leaves_none_open():
    adapter, batch = tte.adapt(mlp(norm=torch.nn.BatchNorm1d), "tent"), randn(8, 8)
    run(adapter, [batch] * 2)

    def interrupt_after_a_builtin(frame, event, _):
        if event == "c_return" and frame.f_code.co_name == "transaction":
            raise KeyboardInterrupt

    try:
        sys.setprofile(interrupt_after_a_builtin)
        with suppress(KeyboardInterrupt):
            adapter(batch)
    finally:
        sys.setprofile(None)
    run(adapter, [batch] * 40)  # A measurement nests another transaction.
    assert adapter.stats.samples == 8 * adapter.stats.steps > 320


def learnt(network):
    """The ViT stays sure of itself here, so the safeguards would let its source answer."""
    adapter = tte.adapt(golden_model(network), ensemble="paper" if network == "vit" else None)
    for _ in range(4):
        run(adapter, golden_images() + 0.5)
    return adapter


@pytest.mark.parametrize("network", ["vit", "bn"])
def test_the_export_equals_predict_through_torch_export_and_onnx(network, tmp_path):
    adapter, images = learnt(network), golden_images()[0] + 0.5
    expected, model = adapter.predict(images), adapter.export()
    assert not torch.allclose(expected, golden_model(network)(images), atol=0.01)

    program = torch.export.export(model, (images,))
    torch.onnx.export(program, (images,), tmp_path / "model.onnx", input_names=["x"], verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (through_onnx,) = session.run(None, {"x": images.numpy()})
    found = {
        "export": model(images),
        "torch.export": program.module()(images),
        "ONNX": torch.from_numpy(through_onnx),
    }
    torch.testing.assert_close(found, dict.fromkeys(found, expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", ["t3a", "lame", "foa", "roid", "tent+tda"])
def test_an_answer_that_no_plain_model_gives_is_not_exported(method):
    options = {"source": golden_images("source_images")} if method == "foa" else {}
    adapter = tte.adapt(golden_model("vit"), method, **options)
    with pytest.raises(tte.TTEError, match=r'export\("adapter"\)'):
        adapter.export()
    assert isinstance(adapter.export("adapter"), torch.nn.Module)
