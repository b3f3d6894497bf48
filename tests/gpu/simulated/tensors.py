"""Makes meta tensors stand for CUDA tensors, and reports each operation on them to the simulated GPU.

Only integers that came from the host have values, since plain torch code branches on lengths and slots. Any
other number reads as 0 and any other condition as true, so comparisons with plain torch pass.
"""

import weakref
from functools import cache

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

CUDA, META, CPU = torch.device("cuda", 0), torch.device("meta"), torch.device("cpu")
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
INTEGERS = (torch.int32, torch.int64)
INDEXING = {"index", "index_put", "index_put_"}  # their indices may be on the host
# The host needs the result of these, or must learn its shape.
READS = {
    "_local_scalar_dense",
    "equal",
    "nonzero",
    "masked_select",
    "_unique2",
    "unique_consecutive",
    "bincount",
}
VIEWS = {"narrow", "chunk", "unflatten", "split", "view_as", "expand_as", "numpy_T"}  # that never copy
FUSED = {"rms_norm", "layer_norm"}  # one CUDA kernel each, where the meta device would make temporaries
MAX_VALUES = 2**16  # in a tensor whose values are kept
LAYOUTS = {}  # the results of each call seen so far, since torch computes most meta shapes slowly, in Python


def on_meta(value):
    is_cuda = type(value) in (torch.device, str) and str(value).partition(":")[0] == "cuda"
    return META if is_cuda else value


def tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    return [x for part in value for x in tensors_in(part)] if isinstance(value, (list, tuple)) else []


def layout(value):
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    return tuple(map(layout, value)) if isinstance(value, (list, tuple)) else (type(value), value)


@cache
def describe(operator):
    """Its name, and whether it is made of other operators. `reshape` is, and so may copy."""
    name = operator.overloadpacket.__name__
    return name, name not in VIEWS and operator.has_kernel_for_dispatch_key(COMPOSITE)


class CudaNames(TorchFunctionMode):
    """Translates between the cuda device that the code sees and the meta device that torch uses."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        if name == "__get__":
            attribute = function.__self__.__name__
            if attribute in ("device", "is_cuda") and args[0].is_meta:
                return CUDA if attribute == "device" else True
            return function(*args)
        if function is torch.device:
            return function(*args, **kwargs or {})
        if name == "scaled_dot_product_attention" and args[0].is_meta:
            return self._attention(*args, **kwargs or {})
        if name in FUSED and args[0].is_meta:
            if not all(x.is_meta for x in tensors_in([*args, *(kwargs or {}).values()])):
                self.gpu.fault("mixed devices", name)
            return torch.empty_like(args[0])
        if name == "pin_memory":
            return args[0]
        if name in ("tolist", "__format__") and args[0].is_meta:
            return function(args[0].cpu(), *args[1:])
        kwargs = {key: on_meta(value) for key, value in (kwargs or {}).items() if key != "pin_memory"}
        if name in ("tensor", "as_tensor") and kwargs.get("device") == META:
            return function(*args, **kwargs | {"device": None}).to(META)
        return function(*map(on_meta, args), **kwargs)

    def _attention(self, queries, keys, values, attn_mask=None, *_, enable_gqa=False, **__):
        """Follows torch's choice of kernel, which is cuDNN's on Hopper, and with grouped heads maybe none."""
        if not (keys.is_meta and values.is_meta and (attn_mask is None or attn_mask.is_meta)):
            self.gpu.fault("mixed devices", "scaled_dot_product_attention")
        is_hopper = self.gpu.card.capability >= (9, 0)
        if is_hopper and torch.backends.cuda.cudnn_sdp_enabled() and queries.dtype.itemsize == 2:
            self.gpu.plans_attention((queries.shape, keys.shape))
        elif enable_gqa and attn_mask is not None and queries.shape[1] != keys.shape[1]:
            self.gpu.fault("silent fallback", "attention with a mask and grouped heads stores all its scores")
        elif attn_mask is not None:  # the memory-efficient kernel takes the mask as a bias
            torch.empty_like(attn_mask, dtype=queries.dtype)
        batch, heads, length, _ = queries.shape
        return queries.new_empty(batch, length, heads, values.shape[-1]).transpose(1, 2)


class CudaOperations(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu
        self.values = weakref.WeakKeyDictionary()  # a device storage → the host storage with its integers
        self.counted = weakref.WeakSet()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, (name, is_composite) = kwargs or {}, describe(operator)
        if operator.is_view and not is_composite:
            return operator(*args, **kwargs)
        inputs = tensors_in([*args, *kwargs.values()])
        on_device = [x for x in inputs if x.is_meta]
        if is_composite and (on_device or name == "to"):
            with self:  # inference mode would hide the operations that it is made of
                return operator._op_dk(COMPOSITE, *args, **kwargs)
        elif operator.is_view or not (on_device or kwargs.get("device") == META):
            return operator(*args, **kwargs)
        elif name in ("_to_copy", "copy_"):
            results = self._copy(operator, args, kwargs)
        else:
            if any(x.dim() and not x.is_meta for x in inputs):
                if name in INDEXING and args[0].is_meta and all(x.is_meta or not x.dim() for x in args[2:3]):
                    self.gpu.copies_from_host()
                else:
                    self.gpu.fault("mixed devices", name)
            results = self._compute(operator, name, args, kwargs, inputs)
        for result in tensors_in(results):
            if result.is_meta and (storage := result.untyped_storage()) not in self.counted:
                self.counted.add(storage)
                self.gpu.allocate(storage)
        return results

    def _copy(self, operator, args, kwargs):
        source = args[-1] if len(args) == 1 else args[1]
        target = operator(*args, **kwargs) if len(args) > 1 and args[0].is_meta else None
        if source.is_meta and (kwargs.get("device") == CPU or not args[0].is_meta):
            self.gpu.reads_on_host("a copy to the host")
            values = self._on_host(source)
            return operator(values, **kwargs) if len(args) == 1 else args[0].copy_(values)
        target = operator(*args, **kwargs) if target is None else target
        if not source.is_meta:
            self.gpu.copies_from_host()
        self.values.pop(target.untyped_storage(), None)
        if len(args) == 1 and self._is_known(source):
            self._remember(target, self._on_host(source))
        return target

    def _compute(self, operator, name, args, kwargs, inputs):
        if name in INDEXING and any(x is not None and x.dtype == torch.bool for x in args[1]):
            self.gpu.reads_on_host("a boolean index")
            args = args[0], [part for x in args[1] for part in self._as_indices(x)], *args[2:]
            inputs = tensors_in(args)
        is_known = inputs and all(map(self._is_known, inputs)) and "device" not in kwargs
        if name in READS:
            self.gpu.reads_on_host(name)
        if name in READS or (is_known and not operator._schema.is_mutable):
            if name == "equal" and not is_known:
                return True
            return tree_map_only(
                Tensor, self._upload, operator(*tree_map_only(Tensor, self._on_host, args), **kwargs)
            )
        if operator._schema.is_mutable:
            self.values.pop(kwargs.get("out", args[0]).untyped_storage(), None)
        key = operator, layout(args), layout([item for item in kwargs.items() if item[0] != "generator"])
        if key in LAYOUTS and operator._schema.is_mutable:
            return kwargs.get("out", args[0])
        if key in LAYOUTS:
            return tree_map_only(Tensor, lambda x: x.new_empty_strided(x.shape, x.stride()), LAYOUTS[key])
        results = operator(*args, **kwargs)
        if all(x.is_meta for x in tensors_in(results)) and name != "_unsafe_view":
            LAYOUTS[key] = tree_map_only(Tensor, lambda x: x.new_empty_strided(x.shape, x.stride()), results)
        return results

    def _as_indices(self, index):
        is_mask = index is not None and index.dtype == torch.bool
        return map(self._upload, self._on_host(index).nonzero().unbind(1)) if is_mask else [index]

    def _is_known(self, tensor):
        return tensor.untyped_storage() in self.values if tensor.is_meta else tensor.dtype in INTEGERS

    def _on_host(self, tensor):
        if not tensor.is_meta:
            return tensor
        if (storage := self.values.get(tensor.untyped_storage())) is None:
            return torch.full((), tensor.dtype == torch.bool, dtype=tensor.dtype).expand(tensor.shape)
        return torch.empty(0, dtype=tensor.dtype).set_(
            storage, tensor.storage_offset(), tensor.shape, tensor.stride()
        )

    def _upload(self, values):
        self._remember(tensor := torch.empty_like(values, device=META), values)
        return tensor

    def _remember(self, tensor, values):
        if tensor.dtype in (*INTEGERS, torch.bool) and tensor.numel() <= MAX_VALUES:
            copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(values)
            self.values[tensor.untyped_storage()] = copy.untyped_storage()
