"""Results as netCDF files, through xarray, which loads only on use."""

import urllib.parse
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from .files import FORMAT_VERSION, as_path, atomically, check_version

_SAFE = "".join(chr(c) for c in range(33, 127) if chr(c) not in "/%")


def variables(arrays: Mapping[str, Any], *leading: str) -> dict[str, Any]:
    """Users' arrays with dimensions as ArviZ names them. Each name is kept in an attribute."""
    result = {}
    for name, array in arrays.items():
        label = "".join(
            c if c.isalnum() or c == " " else urllib.parse.quote(c, _SAFE) for c in name
        )
        if label in ("", ".", "chain", "draw", "run") or "_dim_" in label:
            label = "%" + label.replace("_", "%5F")
        dims = *leading, *(f"{label}_dim_{i}" for i in range(np.ndim(array) - len(leading)))
        result[label] = dims, np.asarray(array), {"name": name}
    return result


def named_arrays(group: Any) -> dict[str, np.ndarray]:
    return {array.attrs["name"]: array.values for array in group.data_vars.values()}


def as_tree(kind: str, attributes: Mapping[str, Any], groups: Mapping[str, Any]) -> Any:
    import xarray

    tree = xarray.DataTree.from_dict({name: xarray.Dataset(x) for name, x in groups.items()})
    tree.attrs = {"jaxbip_kind": kind, "format_version": FORMAT_VERSION, **attributes}
    return tree


def write(tree: Any, path: Any) -> None:
    """Built in memory: the HDF5 library does not survive a full disk."""
    path = as_path(path, "path")
    if jax.process_index() == 0:
        with atomically(path) as file:
            file.write(tree.to_netcdf(engine="h5netcdf"))


def read(path: Any) -> Any:
    import xarray

    path = as_path(path, "path")
    with path.open("rb") as file:
        try:
            with xarray.open_datatree(file, engine="h5netcdf") as lazy:
                tree = lazy.load()
        except (OSError, ValueError, KeyError, RuntimeError) as error:
            raise ValueError(f"{path} is truncated, damaged or not netCDF ({error})") from None
    if "jaxbip_kind" not in tree.attrs:
        raise ValueError(f"{path} was not saved by jaxbip")
    check_version(tree.attrs["format_version"], path)
    return tree


def provenance_of(tree: Any) -> dict[str, str]:
    return {n: x for n, x in tree.attrs.items() if n not in ("jaxbip_kind", "format_version")}
