"""Replay against eager: as CUDA graphs on a GPU, and through a simulation of them anywhere."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import tte_registry as tte
from tests.support.course import course_adapter, course_batches, follow_course
from tests.support.models import (
    assert_same_state,
    golden_images,
    golden_model,
    mlp,
    occlude,
    randn,
    run,
)
from tests.support.replay import SimulatedRecorder
from tte_registry.engine.execution import captured, graphs


class Pair:
    """A replayed adapter beside an eager one. Each call checks that they still agree."""

    def __init__(self, device, method, network="gn", **settings):
        ensemble = tte.Ensemble(ramp_samples=24, dropout=0.3)
        settings = {"lr": 0.002, "ensemble": ensemble, "precision": "fp32", **settings}
        self.device = device
        self.adapters = self.replayed, self.eager = [
            tte.adapt(golden_model(network).to(device), method, execution=execution, **settings)
            for execution in ("auto", "compacted")
        ]

    def __call__(self, images):
        logits, expected = (adapter(images.to(self.device)) for adapter in self.adapters)
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0, equal_nan=True)
        assert_same_state(*self.adapters, atol=1e-4)
        return logits

    @property
    def graphs(self):
        return len(self.replayed._runner.graphs.captured)


@pytest.mark.parametrize("network", ["vit", "gn", "bn"])
@pytest.mark.parametrize("method", ["tent", "sar", "deyo", "zerosiam"])
@pytest.mark.usefixtures("trusting")
def test_replay_equals_eager_from_the_first_call(graph_device, method, network):
    pair = Pair(graph_device, method, network)
    run(pair, golden_images()[:5])
    assert pair.graphs == (2 if network == "bn" else 1), "a measurement has its own"
    assert pair.replayed.stats.selected_samples


@pytest.mark.parametrize("method", ["spa", "actmad", "neo", "tda"])
@pytest.mark.usefixtures("trusting")
def test_replay_equals_eager_for_methods_that_reach_further(graph_device, method):
    source = {"source": golden_images("source_images")} if method == "actmad" else {}
    pair = Pair(graph_device, method, ensemble=None, lr=0.0002, **source)
    run(pair, golden_images()[:3])
    pair(golden_images()[3, :7])
    assert pair.graphs == 1


def test_earlier_logits_are_not_overwritten(graph_device):
    pair = Pair(graph_device, "tent")
    first = pair(golden_images()[0])
    kept = first.clone()
    pair(golden_images()[1])
    assert torch.equal(first, kept)


@pytest.mark.usefixtures("trusting")
def test_changes_between_replays(graph_device):
    pair, images = Pair(graph_device, "sar"), golden_images()
    run(pair, images[:2])
    state = pair.eager.state_dict()
    for change in (
        lambda adapter: setattr(adapter, "lr", 0.02),
        lambda adapter: adapter.reset(),
        lambda adapter: adapter.load_state_dict(state),
        lambda adapter: adapter.predict(images[9].to(graph_device)),
    ):
        for adapter in pair.adapters:
            change(adapter)
        pair(images[2])
        pair(images[3, :5])


class Bright(tte.Method):
    @tte.hookimpl
    def tte_select(self, step):
        return step.inputs[:, 0, 0, 0] > 0


@pytest.mark.usefixtures("trusting")
def test_any_number_of_rows_may_be_selected(graph_device):
    pair = Pair(graph_device, ["tent", Bright()])
    for images, selected in zip(golden_images().clone(), [8, 3, 0, 7], strict=False):
        images[:, 0, 0, 0] = torch.where(torch.arange(8) < selected, 1, -1)
        pair(images)
        assert pair.replayed.stats.selected_share == selected / 8
    images[0, 1, 1, 1] = torch.nan
    assert pair(images).isnan().any(1).tolist() == [True] + [False] * 7


def test_the_number_of_graphs_is_bounded(graph_device, monkeypatch, caplog):
    monkeypatch.setattr(graphs, "MOST_SHAPES", 2)
    pair = Pair(graph_device, "tent")
    for size in (5, 6, 7, 8, 5):
        pair(golden_images()[0, :size])
    assert pair.graphs == 2
    assert caplog.text.count("more than 2 shapes") == 1


def test_a_step_that_cannot_be_captured_says_why_once(graph_device, caplog):
    pair = Pair(graph_device, "deyo", transform=occlude)
    run(pair, golden_images()[:3])
    assert pair.graphs == 0
    assert caplog.text.count("deyo runs eagerly, not as a CUDA graph: it reads") == 1


@pytest.mark.parametrize("network", ["vit", "bn"])
@pytest.mark.parametrize("method", ["tent", "deyo", "roid"])
def test_a_short_batch_is_padded_into_the_graph_of_a_full_one(graph_device, method, network):
    pair = Pair(graph_device, method, network, lr=None, ensemble=tte.Ensemble.paper(anchor=0.1))
    for images, size in zip(golden_images(), [8, 5, 8, 7, 2, 8], strict=False):
        assert len(pair(images[:size])) == size
    assert pair.graphs == 1


def test_a_short_size_that_recurs_gets_a_graph_of_its_own(graph_device):
    pair = Pair(graph_device, "tent", ensemble=False)
    pair(golden_images()[0])
    run(pair, golden_images()[: graphs.PADDED_STEPS, :2])
    assert pair.graphs == 1
    pair(golden_images()[0, :2])
    assert [step.size for _, step in pair.replayed._runner.graphs.captured] == [8, 2]


def test_deterministic_algorithms_turn_padding_off(graph_device, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    pair = Pair(graph_device, "tent", ensemble=False)
    pair(golden_images()[0])
    pair(golden_images()[1, :7])
    assert pair.graphs == 2


def with_bright(count, seed):
    """Sixteen images, of which `Bright` selects `count` at random places."""
    images = golden_images().flatten(0, 1)[4 * seed :][:16].clone()
    images[:, 0, 0, 0] = torch.where(randn(16, seed=seed).argsort() < count, 1, -1)
    return images


@pytest.mark.usefixtures("tuned_small_models")
@pytest.mark.parametrize(("method", "network"), [("sar", "gn"), ("deyo", "vit"), ("deyo", "bn")])
def test_buckets_follow_the_selection_and_never_drop_a_row(graph_device, method, network):
    options = {"entropy_margin": 1.0} | ({"plpd_threshold": 0.0} if method == "deyo" else {})
    ensemble = tte.Ensemble.paper(dropout=0.3)
    pair = Pair(graph_device, [Bright(), method], network, ensemble=ensemble, **options)
    for seed, count in enumerate([3, 4, 0, 7, 2, 16, 5]):
        pair(with_bright(count, seed))
    ((_, step),) = pair.replayed._runner.graphs.captured
    assert {sizes[0] for sizes in step._graphs if sizes} >= {4, 8}
    assert pair.replayed.stats.steps == 7


@pytest.mark.usefixtures("tuned_small_models")
def test_a_replay_goes_back_through_a_bucket_of_rows_alone(monkeypatch):
    monkeypatch.setattr(graphs, "recorder_for", lambda device: SimulatedRecorder())
    adapter = tte.adapt(golden_model("gn"), ["tent", Bright()], ensemble=False)
    costs = []
    for seed, count in enumerate([3, 3, 3, 4, 5, 5, 5]):
        with FlopCounterMode(display=False) as counter:
            adapter(with_bright(count, seed))
        costs.append(counter.get_flop_counts()["Global"][torch.ops.aten.convolution_backward])
    of_four, of_overflow, of_eight = costs[3], costs[4], costs[6]
    assert (of_overflow, of_eight) == (of_four + 4 * of_four, 2 * of_four)


def test_the_number_of_buckets_is_bounded(graph_device, monkeypatch, tuned_small_models):
    monkeypatch.setattr(captured, "MOST_GRAPHS", 2)
    monkeypatch.setattr(captured, "REMEMBERED_STEPS", 1)
    pair = Pair(graph_device, ["tent", Bright()], ensemble=False)
    for seed, count in enumerate([7, 2, 2, 11, 11]):
        pair(with_bright(count, seed))
    ((_, step),) = pair.replayed._runner.graphs.captured
    assert list(step._graphs) == [(), (8,)]


def test_out_of_memory_frees_the_other_shapes_and_tries_again(monkeypatch):
    class Tight(SimulatedRecorder):
        used = False

        def warm_up(self, step):
            if self.used:
                raise torch.OutOfMemoryError
            step()

        def record(self, step):
            self.used = True
            return super().record(step)

    monkeypatch.setattr(graphs, "recorder_for", lambda device: Tight())
    pair = Pair("cpu", "tent", ensemble=False)
    pair(golden_images()[0, :4])
    pair(golden_images()[1])
    assert [step.size for _, step in pair.replayed._runner.graphs.captured] == [8]


@pytest.mark.usefixtures("tuned_small_models")
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_replay_equals_eager_through_trust_its_loss_and_a_roll_back(graph_device, backend):
    batches = [batch.to(graph_device) for batch in course_batches()]
    replayed, eager = (
        course_adapter(graph_device, precision="fp32", backend=b, execution=execution)
        for b, execution in ((backend, "auto"), ("torch", "compacted"))
    )
    torch.testing.assert_close(
        follow_course(replayed, batches), follow_course(eager, batches), atol=1e-4, rtol=1e-4
    )
    assert replayed._runner.graphs.captured
    assert replayed._runner.graphs.refusal is None


def test_a_model_whose_samples_depend_on_each_other_is_never_padded(graph_device):
    class Centres(torch.nn.Sequential):
        def forward(self, x):
            return super().forward(x - x.mean(0))

    model, batch = Centres(*mlp()).to(graph_device), randn(16, 8).to(graph_device)
    adapter = tte.adapt(model, "source", precision="fp32")
    for size in (16, 5):
        torch.testing.assert_close(adapter(batch[:size]), model(batch[:size]))
