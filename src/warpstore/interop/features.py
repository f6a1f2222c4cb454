"""A feature store for PyTorch Geometric, over Arrays."""

from typing import Any, NoReturn

from warpstore.arrays.array import Array, page_cache_of
from warpstore.arrays.indexing import choose
from warpstore.errors import DeviceError
from warpstore.extras import require
from warpstore.interop.tensors import check_has_tensor_rows
from warpstore.runtime.queue import queue_for
from warpstore.runtime.tracing import compilable
from warpstore.runtime.views import device_of

torch = require("torch", "pyg", "FeatureStore")
pyg = require("torch_geometric.data.feature_store", "pyg", "FeatureStore")


class _Attr(pyg.TensorAttr):  # type: ignore[misc,name-defined]
    def is_set(self, key: str) -> bool:
        """Compare by identity. PyG uses `!=`, which fails on a NumPy index."""
        return getattr(self, key) is not pyg._FieldStatus.UNSET  # noqa: SLF001


@compilable
class FeatureStore(pyg.FeatureStore):  # type: ignore[misc,name-defined]
    """A PyTorch Geometric feature store whose features are Arrays, and so may stay on disk.

    PyG's loaders take it as `(store, graph_store)`. A group is a node type, or None in a
    homogeneous graph.

    - `store[group, name, None] = array` adds or replaces an Array.
    - `store[group, name, index]` returns rows as a tensor on the Array's device, or all of them for
      None. The next warpstore call raises a failed read.
    - `store[group, name, index] = rows` writes rows to the Array.
    - `del store[group, name]` removes the Array, which stays open.

    These raise KeyError for a missing name, TypeError for a tensor in place of an Array or for a
    dtype that no tensor can hold, and DeviceError in a forked worker that cannot use the device.
    """

    def __init__(self) -> None:
        super().__init__(_Attr)
        self._arrays: dict[tuple[Any, str], Array] = {}

    def get_all_tensor_attrs(self) -> list[Any]:
        """List the Arrays in the store.

        Returns:
            A TensorAttr with the group and the name of each.
        """
        return [pyg.TensorAttr(*key) for key in self._arrays]

    def update_tensor(self, tensor: Any, *args: Any, **kwargs: Any) -> bool:
        """Write rows to an Array, or replace the Array, as `put_tensor` does.

        Args:
            tensor: The rows, or an Array if the index is None.
            args, kwargs: A TensorAttr, or its `group_name`, `attr_name` and `index`.

        Returns:
            True.

        Raises:
            KeyError: There is no such Array to write to.
            TypeError: An Array came with an index, or rows came without one.
            ValueError: The Array is read-only or closed.
        """
        # PyG's version would first remove the Array that it is to write to.
        return bool(self.put_tensor(tensor, *args, **kwargs))

    def __reduce__(self) -> NoReturn:
        raise TypeError("a FeatureStore cannot be pickled; start a loader's workers with 'fork'")

    def _put_tensor(self, tensor: Any, attr: Any) -> bool:
        if isinstance(tensor, Array) != (attr.index is None):
            raise TypeError(
                "put an Array with the index None, to add it, or rows with an index, to write them "
                f"to one; not {type(tensor).__name__} with {type(attr.index).__name__}"
            )
        if attr.index is None:
            check_has_tensor_rows(tensor)
            self._arrays[attr.group_name, attr.attr_name] = tensor
        else:
            self._array(attr)[attr.index] = tensor
        return True

    def _get_tensor(self, attr: Any) -> Any:
        return torch.from_dlpack(self._array(attr)[... if attr.index is None else attr.index])

    def _get_tensor_size(self, attr: Any) -> tuple[int, ...] | None:
        array = self._arrays.get((attr.group_name, attr.attr_name))
        if array is None or attr.index is None:
            return None if array is None else array.shape
        queue = queue_for(device_of(self._array(attr)))
        return choose(attr.index, len(array), queue).shape + array.shape[1:]

    def _remove_tensor(self, attr: Any) -> bool:
        if attr.index is not None:
            raise ValueError("only a whole Array can be removed, with the index None")
        return self._arrays.pop((attr.group_name, attr.attr_name), None) is not None

    def _array(self, attr: Any) -> Array:
        if (key := (attr.group_name, attr.attr_name)) not in self._arrays:
            raise KeyError(f"the store has no {key}; it has {list(self._arrays)}")
        array = self._arrays[key]
        if page_cache_of(array).runtime.is_forked:
            raise DeviceError(
                f"a forked worker cannot use {page_cache_of(array).device.name}; give the loader "
                "filter_per_worker=False, so that its workers only sample"
            )
        return array
