"""ROS parameters from the declared settings."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import Field, fields
from typing import Any

from rcl_interfaces.msg import (
    FloatingPointRange,
    IntegerRange,
    ParameterDescriptor,
    SetParametersResult,
)

from lifelong_depth_ros.errors import DepthError, explain
from lifelong_depth_ros.settings import Settings

Values = dict[str, Any]


def _descriptor(item: Field[Any], read_only: bool) -> Any:
    choices, limits = item.metadata["choices"], item.metadata["limits"]
    # Dynamic typing lets 60 stand for 60.0, and 2 name an environment.
    descriptor = ParameterDescriptor(
        description=item.metadata["description"],
        additional_constraints=f"one of {', '.join(choices)}" if choices else "",
        read_only=read_only,
        dynamic_typing=True,
    )
    if limits and isinstance(item.default, int):
        descriptor.integer_range = [IntegerRange(from_value=limits[0], to_value=limits[1])]
    elif limits and math.isfinite(limits[1]):
        low, high = map(float, limits)
        descriptor.floating_point_range = [FloatingPointRange(from_value=low, to_value=high)]
    return descriptor


def _coerced(item: Field[Any], value: Any) -> Any:
    kind = type(item.default)
    if type(value) is not kind and not (type(value) is int and kind in (float, str)):
        raise DepthError(f"{item.name} is {value!r}, but must be of type {kind.__name__}.")
    return kind(value)


class Parameters:
    """Only `changeable` ones can be set while running, so none is accepted and then ignored."""

    def __init__(
        self,
        node: Any,
        groups: Sequence[type[Settings]],
        changeable: Collection[str] = (),
        check: Callable[[str, Any], None] = lambda name, value: None,
    ) -> None:
        self._node, self._groups, self._check = node, groups, check
        self._fields = {item.name: item for group in groups for item in fields(group)}
        for name, item in self._fields.items():
            node.declare_parameter(name, item.default, _descriptor(item, name not in changeable))
        self._validate(self.values())
        node.add_on_set_parameters_callback(self._on_set)

    def __getitem__(self, name: str) -> Any:
        return _coerced(self._fields[name], self._node.get_parameter(name).value)

    def values(self) -> Values:
        return {name: self[name] for name in self._fields}

    def _validate(self, values: Values) -> None:
        for group in self._groups:
            group.pick(values)

    def _on_set(self, parameters: Sequence[Any]) -> Any:
        try:
            own = (parameter for parameter in parameters if parameter.name in self._fields)
            changes = {p.name: _coerced(self._fields[p.name], p.value) for p in own}
            self._validate(changes)
            for name, value in changes.items():
                self._check(name, value)
        except (DepthError, OSError) as error:
            return SetParametersResult(successful=False, reason=explain(error))
        return SetParametersResult(successful=True)
