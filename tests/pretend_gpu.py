"""A pretend GPU: torch reports a card, and CPU memory stands in for its memory, under CUDA's rules.

It refuses what a card would: operands on two devices, NumPy views of its memory, kernels that only a CPU has, and
collectives on the host's tensors. It counts the operations, and the waits for the card. It cannot
show a fault of a backward kernel, of a stream, or of NCCL itself.

As a script it runs `elip` commands in turn, also under `accelerate launch`: the arguments of each, then `--`.
"""

import os
import sys
import weakref
from contextlib import ExitStack, contextmanager
from itertools import groupby
from types import SimpleNamespace
from unittest.mock import patch

import torch
from accelerate.state import AcceleratorState
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from elip.cli import main

NAME = "Pretend GPU"
aten = torch.ops.aten
TAKE_HOST_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
"""`x[indices]` moves the indices itself, where `index_select` and `gather` do not."""
TAKE_HOST_NUMBERS = {aten.masked_fill, aten.masked_fill_, aten.fill_, aten.isin}
"""Beside the pointwise operators, these accept a host tensor without dimensions."""
READ_VALUES = {aten._local_scalar_dense, aten.is_nonzero, aten.nonzero, aten._unique2, aten.masked_select}
FLOATS_ONLY = {aten.mm, aten.bmm, aten.mv, aten.dot, aten.addmm}
DIFFERENTIATING = {torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad}


class Card:
    """Which memory is the card's. A view shares its base's storage, and so its device."""

    def __init__(self, index):
        self.device = torch.device("cuda", index)
        self.storages = weakref.WeakSet()
        self.pinned = weakref.WeakSet()
        self.operations = 0
        self.waits = 0
        """The calls in which the host would wait for the card."""
        self.is_lenient = False

    def holds(self, tensor):
        with torch._C.DisableTorchFunction():
            return not tensor.is_mkldnn and tensor.untyped_storage() in self.storages

    def pin(self, tensor):
        with torch._C.DisableTorchFunction():
            assert tensor.untyped_storage() not in self.storages, "only the host's memory can be pinned"
            tensor = tensor if tensor.untyped_storage() in self.pinned else tensor.clone()
            self.pinned.add(tensor.untyped_storage())
        return tensor

    def place(self, tensors, on_card=True):
        with torch._C.DisableTorchFunction():
            for tensor in _tensors(tensors):
                (self.storages.add if on_card else self.storages.discard)(tensor.untyped_storage())
        return tensors

    @contextmanager
    def lenient(self):
        """For the backward pass, whose C++ code makes its own tensors on what it knows to be the CPU."""
        before, self.is_lenient = self.is_lenient, True
        try:
            yield
        finally:
            self.is_lenient = before


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _names_cuda(device):
    return isinstance(device, int) or (device is not None and torch.device(device).type == "cuda")


class Placement(TorchFunctionMode):
    """What Python code sees: where a tensor is, and the calls that make or move one."""

    def __init__(self, card):
        super().__init__()
        self.card = card
        self.attributes = {
            torch.Tensor.device.__get__: card.device,
            torch.Tensor.is_cuda.__get__: True,
            torch.Tensor.is_cpu.__get__: False,
        }

    def __torch_function__(self, function, types, args=(), kwargs=None):
        card, kwargs = self.card, kwargs or {}
        if function in self.attributes:
            return self.attributes[function] if card.holds(args[0]) else function(*args)
        if function in (torch.Tensor.to, torch.Tensor.cpu, torch.Tensor.cuda):
            return self._move(function, *args, **kwargs)
        if function in (torch.Tensor.numpy, torch.Tensor.__array__) and card.holds(args[0]):
            raise TypeError("can't convert cuda device type tensor to numpy")
        if function is torch.Tensor.tolist:
            card.waits += card.holds(args[0])
        if function in DIFFERENTIATING:
            with card.lenient():
                return function(*args, **kwargs)
        if function is not torch._C._nn._parse_to and _names_cuda(kwargs.get("device")):
            card.waits += function in (torch.tensor, torch.as_tensor, torch.asarray)
            with card.lenient():
                made = function(*args, **kwargs | {"device": "cpu"})
            return card.place(made.clone() if function in (torch.as_tensor, torch.asarray) else made)
        result = function(*args, **kwargs)
        if function in (torch.Tensor.new_tensor, torch.Tensor.__deepcopy__):
            card.place(result, card.holds(args[0]))
        elif function is not torch._C._nn._parse_to and kwargs.get("device") is not None:
            card.place(result, on_card=False)
        return result

    def _move(self, function, tensor, *args, copy=False, **kwargs):
        card, dtype = self.card, tensor.dtype
        if function is not torch.Tensor.to:
            to_card = function is torch.Tensor.cuda
        elif args and isinstance(args[0], torch.Tensor):
            to_card, dtype = card.holds(args[0]), args[0].dtype
        else:
            device, wanted, *_ = torch._C._nn._parse_to(*args, **kwargs)
            if device is None or device.type == "meta" or tensor.is_meta:
                return tensor.to(*args, copy=copy, **kwargs)
            to_card, dtype = _names_cuda(device), wanted or dtype
        if to_card != card.holds(tensor):
            card.waits += not (kwargs.get("non_blocking") and tensor.untyped_storage() in card.pinned)
        return card.place(tensor.to(dtype, copy=copy or to_card != card.holds(tensor)), to_card)


class Rules(TorchDispatchMode):
    """What the kernels see. Whatever is computed from the card's memory lands there too."""

    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        card, kwargs = self.card, kwargs or {}
        with torch._C.DisableTorchFunction():
            operands = _tensors((args, kwargs))
            on_host = [tensor for tensor in operands if not card.holds(tensor)]
            if len(on_host) == len(operands) or operator.is_view:
                return operator(*args, **kwargs)
            card.operations += 1
            if not card.is_lenient:
                _check(operator, args, on_host)
                card.waits += operator.overloadpacket in READ_VALUES or any(tensor.ndim for tensor in on_host)
            result = operator(*args, **kwargs)
            return result if operator._schema.is_mutable and not card.is_lenient else card.place(result)


def _check(operator, args, on_host):
    family = operator.overloadpacket
    if operator.namespace == "mkldnn":
        raise NotImplementedError(f"{operator} has no CUDA kernel")
    if family in FLOATS_ONLY and not args[0].is_floating_point():
        raise NotImplementedError(f"{operator} is not implemented for {args[0].dtype} on CUDA")
    if family is aten.native_layer_norm and args[2] is not None and args[2].dtype != args[0].dtype:
        raise RuntimeError(f"{operator} on CUDA needs weights in {args[0].dtype}, not {args[2].dtype}")
    allowed = []
    if family is aten.copy_:
        allowed = args
    elif family in TAKE_HOST_INDICES:
        allowed = [*args[1], *(value for value in args[2:3] if not value.ndim)]
    elif family in TAKE_HOST_NUMBERS or torch.Tag.pointwise in operator.tags:
        allowed = [tensor for tensor in _tensors(args[operator._schema.is_mutable :]) if not tensor.ndim]
    if any(all(tensor is not other for other in allowed) for tensor in on_host):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got cuda and cpu")


def _for_optimizers():
    """They ask for the stream, and sort their tensors by device in C++, which knows the truth."""

    def by_device(lists, with_indices=False):
        groups = group(lists, with_indices)
        return {(_tensors(found)[0].device, dtype): found for (_, dtype), found in groups.items()}

    group = torch._C._group_tensors_by_device_and_dtype
    yield patch.object(torch._C, "_group_tensors_by_device_and_dtype", by_device)
    yield patch.object(torch.accelerator, "current_stream", lambda: SimpleNamespace(is_capturing=lambda: False))


def _as_nccl(card):
    """gloo does the work. Like NCCL, it takes only the card's tensors."""

    def card_only(collective):
        def call(*args, **kwargs):
            if not all(map(card.holds, _tensors(args))):
                raise RuntimeError("No backend type associated with device type cpu")
            with card.lenient():
                return collective(*args, **kwargs)

        return call

    def wrap(self, module, device_ids=None, output_device=None, **options):
        with card.lenient(), torch._C.DisableTorchFunction():
            ddp(self, module, **options)

    start, barrier, ddp = distributed.init_process_group, distributed.barrier, DistributedDataParallel.__init__
    yield patch.object(distributed, "init_process_group", lambda backend, **options: start("gloo", **options))
    yield patch.object(distributed, "barrier", lambda **_: barrier())
    yield patch.object(DistributedDataParallel, "__init__", wrap)
    for name in ("all_reduce", "all_gather_into_tensor"):
        yield patch.object(distributed, name, card_only(getattr(distributed, name)))


@contextmanager
def pretend_gpu(capability=(8, 6)):
    """Gives the card, on this thread. Each of several processes has one of its own."""
    card = Card(int(os.environ.get("LOCAL_RANK", 0)))
    answers = {
        "is_available": True,
        "device_count": int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        "current_device": card.device.index,
        "get_device_name": NAME,
        "get_device_capability": capability,
        "max_memory_reserved": 10**9,
        "is_current_stream_capturing": False,
        "set_device": None,
        "synchronize": None,
    }
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(patch.object(torch.cuda, name, lambda *_, answer=answer, **__: answer))
        stack.enter_context(patch.object(torch.Tensor, "pin_memory", lambda tensor: card.pin(tensor)))
        for context in (*_for_optimizers(), *_as_nccl(card), Rules(card), Placement(card)):
            stack.enter_context(context)
        AcceleratorState._reset_state(reset_partial_state=True)  # it remembers the first device that it saw
        stack.callback(AcceleratorState._reset_state, reset_partial_state=True)
        yield card


if __name__ == "__main__":
    with pretend_gpu() as pretended:
        for is_separator, arguments in groupby(sys.argv[1:], "--".__eq__):
            if not is_separator and main(list(arguments)):
                sys.exit(1)
    assert pretended.operations
