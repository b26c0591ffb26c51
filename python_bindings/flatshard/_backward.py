"""One backward pass: which calls are open, when gradients are reduced, and how it ends."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar

from flatshard import _private
from flatshard._gradients import UnitGradients
from flatshard._launch import World
from flatshard._model import Model
from flatshard._native import FlatshardError
from flatshard._unit import Param, Unit

if TYPE_CHECKING:
    from flatshard._call import Call, Weights


class _Ending:
    """Autograd calls it at the end of a backward, or after an exception just drops it."""

    def __init__(self, backward: "Backward") -> None:
        self._backward = backward

    def __call__(self) -> None:
        self._backward.finish()

    def __del__(self) -> None:
        self._backward.abort()


class Backward:
    _current: ClassVar[dict[World, "Backward"]] = {}

    def __init__(self, world: World) -> None:
        self._world = world
        self._open: list[Call] = []
        self._models: list[Model] = []
        # True while the books are being changed. If an exception leaves it so, they are lost.
        self._changing = False

    @classmethod
    def of(cls, world: World) -> "Backward":
        """The one in progress. Nested backwards are part of the outermost."""
        if world not in cls._current:
            cls._current[world] = cls(world)
            _private.after_this_backward(_Ending(cls._current[world]))
        return cls._current[world]

    @classmethod
    def recover(cls, world: World) -> None:
        """Outside any backward: cleans up after a failed one, or raises if that cannot be done."""
        if world in cls._current:
            cls._current[world].abort()
        if world in cls._current:
            world.job.describe()  # Raises the job's own error, if it has one.
            raise FlatshardError(
                "training cannot go on: a backward was interrupted while it reduced gradients"
            )

    def open(self, call: "Call", weights: "Weights", wanted: set[Param]) -> None:
        model, wrapper, engine = call.model, call.wrapper, call.engine
        if engine is None or engine is not model.engine:
            raise FlatshardError("the model's parameters were replaced since this forward")
        if call.edits != sum(unit.edits.count for unit in wrapper.units):
            raise FlatshardError(
                f"weights of {wrapper.units[0].name} were changed in place between its forward and "
                "its backward; step the optimizer after the backward"
            )
        # These never reach their entry nodes when the backward is for other inputs alone.
        for later in [other for other in reversed(self._open) if other.began > call.ended]:
            self.close(later)

        self._changing = True
        if model not in self._models:
            self._models.append(model)
            # A view of a weight that was saved outside its unit must not find the same version.
            for unit in model.units if not model.active else ():
                unit.weights.guard(False)
        call.task, call.wanted = _private.backward_task(), wanted
        self._open.append(call)
        for unit in wrapper.units:
            needs_slot = any(param.unit is unit for param in wanted)
            handover, address = engine.before_backward(
                unit.weights.number, unit.unshard_in_backward or not needs_slot, needs_slot
            )
            model.hand_over(handover)
            unit.gradients.open_calls += 1
            if needs_slot:
                unit.gradients.take_slot(address)
        model.prefetch(wrapper.backward_prefetch)
        if all(unit.unshard_in_backward for unit in wrapper.units):
            call.reactivate(weights)
        self._changing = False

    def close(self, call: "Call", reduce: bool = True) -> None:
        assert call.engine is not None
        self._changing = True
        self._open.remove(call)
        call.task = -1
        call.deactivate()
        for unit in reversed(call.wrapper.units):
            call.model.hand_over(call.engine.after_backward(unit.weights.number))
            unit.gradients.open_calls -= 1
            call.awaited[unit] -= 1
            if reduce and call.awaited[unit] <= 0 and _can_reduce(unit):
                unit.gradients.reduce()
        self._changing = False

    def _units(self) -> Iterator[Unit]:
        return (unit for model in self._models for unit in model.units)

    def _await_reductions(self) -> list[UnitGradients]:
        for model in self._models:
            assert model.engine is not None
            model.engine.begin_update()
        everything = (unit.gradients for unit in self._units())
        return [each for each in everything if each.reducing and not each.holds_back()]

    def finish(self) -> None:
        job = self._world.job
        self._world.follow_stream()
        while self._open:
            self.close(self._open[-1])
        self._changing = True
        for unit in self._units():
            if _can_reduce(unit):
                unit.gradients.reduce()
            gradients = unit.gradients
            gradients.sum_replicas()
            gradients.carried_over = gradients.slot is not None or gradients.holds_back()
        reduced = self._await_reductions()

        # A parameter that no rank used keeps its `grad`, or an optimizer would decay it.
        used = [gradients.used for gradients in reduced]
        if job.meet("ends a backward", any(gradients.lacks_some() for gradients in reduced)):
            for text in job.all_gather(";".join(" ".join(map(str, part)) for part in used)):
                for part, theirs in zip(used, text.split(";"), strict=True):
                    part.update(map(int, theirs.split()))
        tensors = [t for g, part in zip(reduced, used, strict=True) for t in g.deliver(part)]
        del self._current[self._world]
        for tensor in tensors:
            for hook in list(tensor.__dict__.get("gradient_hooks", {}).values()):
                hook(tensor)

    def abort(self) -> None:
        """Leaves `grad` as PyTorch does after an exception: with some part of this backward."""
        if self._current.get(self._world) is not self or self._changing:
            return
        with contextlib.suppress(FlatshardError):  # The job has failed, and will say so again.
            while self._open:
                self.close(self._open[-1], reduce=False)
            self._changing = True
            for unit in self._units():
                unit.model.in_doubt |= unit.gradients.carried_over or unit.gradients.holds_back()
                unit.gradients.carried_over = False
                unit.gradients.discard()
            for gradients in self._await_reductions():
                gradients.deliver(())
            del self._current[self._world]


def _can_reduce(unit: Unit) -> bool:
    return unit.sync and unit.gradients.slot is not None and unit.gradients.open_calls == 0
