"""One CUDA graph for a whole training step: augmentation, teacher, loss, clipping, optimiser and EMA."""

from collections.abc import Callable, Hashable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, is_dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from yolonsa.detectors.hub import format_error

MIN_BOX_COUNT = 8
LOSS_TOLERANCE, UPDATE_TOLERANCE = 0.02, 0.2  # relative. GPU reductions are not deterministic, and Adam amplifies that

type Scalars = dict[str, Tensor]
type WeightUpdate = Callable[[Any, Sequence[Any]], Scalars]


def pad_to_bucket(batch: Any) -> Any:
    """Pad the boxes of `batch` to a power of two, so that few graphs suffice and a crowded image slows one step."""
    box_count = max(MIN_BOX_COUNT, 1 << (batch.boxes.classes.shape[1] - 1).bit_length())
    return replace(batch, boxes=batch.boxes.pad_to(box_count))


def _list_tensors(value: Any) -> list[Tensor]:
    if is_dataclass(value):
        return [tensor for member in vars(value).values() for tensor in _list_tensors(member)]
    return [] if value is None else [value]


def _capture_graph(run_step: Callable[[], Scalars], memory_pool: Any) -> tuple[Callable[[], None], Scalars, Any]:
    """Return the function that replays `run_step`, the tensors that it writes, and its memory pool."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, memory_pool, capture_error_mode="thread_local"):  # loader threads pin memory
        outputs = run_step()
    return graph.replay, outputs, graph.pool()


@dataclass(frozen=True)
class _CapturedStep:
    """A graph with its static inputs and outputs."""

    replay: Callable[[], None]
    batch: Any
    values: Tensor
    outputs: Scalars

    def __call__(self, batch: Any, values: Sequence[float]) -> Scalars:
        torch._foreach_copy_(_list_tensors(self.batch), _list_tensors(batch))
        for tensor, value in zip(self.values, values, strict=True):
            tensor.fill_(value)
        self.replay()
        return self.outputs


@dataclass
class StepGraph:
    """Replays `update_weights` from one graph for each input shape. A graph's first step is checked against eager mode.

    Attributes:
        update_weights: A step, from a batch and the values that change between steps, as floats or scalar tensors.
        parameters: The trained tensors.
        list_state: Returns every tensor that a step changes in place.
        report_fallback: Receives the reason for continuing in eager mode.
    """

    update_weights: WeightUpdate
    parameters: Sequence[Tensor]
    list_state: Callable[[], list[Tensor]]
    report_fallback: Callable[[str], None]
    _steps: dict[Hashable, _CapturedStep] = field(default_factory=dict)
    _memory_pool: Any = None
    _is_initialised: bool = False
    _has_failed: bool = False

    def run_step(self, batch: Any, values: Sequence[float], variant: Hashable) -> Scalars:
        """Train on `batch`. Steps share a graph if their shapes and `variant`, the other settings, are equal."""
        batch = pad_to_bucket(batch)
        if self._has_failed or not self._is_initialised:  # the first step creates the optimiser's state
            self._is_initialised = True
            return self.update_weights(batch, values)
        key = (variant, *(tensor.shape for tensor in _list_tensors(batch)))
        return self._steps[key](batch, values) if key in self._steps else self._capture_step(key, batch, values)

    def _capture_step(self, key: Hashable, batch: Any, values: Sequence[float]) -> Scalars:
        device, state = self.parameters[0].device, self.list_state()
        initial_state, initial_weights = [tensor.clone() for tensor in state], self._flatten_weights()

        def run_and_revert[Result](action: Callable[[], Result]) -> tuple[Result, Tensor]:
            try:
                with torch.random.fork_rng([device] if device.type == "cuda" else []):
                    return action(), self._flatten_weights() - initial_weights
            finally:
                torch._foreach_copy_(state, initial_state)

        expected, expected_update = run_and_revert(partial(self.update_weights, batch, values))
        static_batch, static_values = deepcopy(batch), torch.tensor(values, device=device)
        try:
            run_step = partial(self.update_weights, static_batch, list(static_values))
            (replay, outputs, self._memory_pool), _ = run_and_revert(
                partial(_capture_graph, run_step, self._memory_pool)
            )
            step = _CapturedStep(replay, static_batch, static_values, outputs)
            actual, actual_update = run_and_revert(partial(step, batch, values))
        except RuntimeError as error:
            return self._fall_back(f"its capture failed ({format_error(error)})", batch, values)
        is_equal = all(actual[name].isclose(value, LOSS_TOLERANCE, 1e-4) for name, value in expected.items())
        if not (is_equal and (actual_update - expected_update).norm() <= UPDATE_TOLERANCE * expected_update.norm()):
            return self._fall_back("its result differs from an eager step's", batch, values)
        self._steps[key] = step
        return step(batch, values)

    def _flatten_weights(self) -> Tensor:
        return torch.cat([parameter.detach().flatten() for parameter in self.parameters])

    def _fall_back(self, reason: str, batch: Any, values: Sequence[float]) -> Scalars:
        self._has_failed = True
        self._steps.clear()
        for parameter in self.parameters:
            parameter.grad = None
        self.report_fallback(reason)
        return self.update_weights(batch, values)
