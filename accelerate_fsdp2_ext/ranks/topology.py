"""Where a rank stands in the device mesh."""

import math
from dataclasses import dataclass

from torch.distributed.device_mesh import DeviceMesh

from .. import ranks
from ..errors import CheckpointError

_ROLES = ("pp", "dp", "cp", "tp")
# A dimension of any other name splits the data.
_ROLE_OF_NAME = {
    **dict.fromkeys(("pp", "pipeline"), "pp"),
    **dict.fromkeys(("cp", "sp", "context"), "cp"),
    **dict.fromkeys(("tp", "tensor"), "tp"),
}


@dataclass(frozen=True)
class Topology:
    mesh: dict[str, int]
    position: tuple[int, ...]

    @classmethod
    def of(cls, mesh: DeviceMesh | None = None) -> "Topology":
        everyone = ranks.world()
        if mesh is None:
            return cls({"dp_shard": everyone.size}, (everyone.rank,))
        position = mesh.get_coordinate()
        if position is None or mesh.size() != everyone.size:
            raise CheckpointError(f"The mesh has {mesh.size()} of {everyone.size} ranks. Pass the whole mesh.")
        names = mesh.mesh_dim_names or [f"dim{index}" for index in range(mesh.ndim)]
        return cls(dict(zip(names, mesh.shape, strict=True)), tuple(position))

    @property
    def coordinate(self) -> dict[str, int]:
        """This rank's pipeline, data, context and tensor rank."""
        coordinate = dict.fromkeys(_ROLES, 0)
        for (name, size), index in zip(self.mesh.items(), self.position, strict=True):
            coordinate[_role(name)] = coordinate[_role(name)] * size + index
        return coordinate

    @property
    def key(self) -> str:
        return "-".join(f"{role}{index}" for role, index in self.coordinate.items())

    @property
    def data_size(self) -> int:
        return _role_sizes(self.mesh)["dp"]

    def origin(self) -> "Topology":
        return Topology(self.mesh, (0,) * len(self.mesh))

    def matches(self, mesh: dict[str, int]) -> bool:
        """Whether `mesh` has the same coordinates, whatever it calls its dimensions."""
        return have_same_roles(mesh, self.mesh)


def describe(mesh: dict[str, int]) -> str:
    return " x ".join(f"{name}={size}" for name, size in mesh.items())


def extents(mesh: dict[str, int]) -> list[int]:
    """Meshes with equal extents give each rank the same shards."""
    return [size for size in mesh.values() if size > 1]


def have_same_roles(first: dict[str, int], second: dict[str, int]) -> bool:
    return _role_sizes(first) == _role_sizes(second)


def _role(name: str) -> str:
    return _ROLE_OF_NAME.get(name.lower(), "dp")


def _role_sizes(mesh: dict[str, int]) -> dict[str, int]:
    return {role: math.prod(size for name, size in mesh.items() if _role(name) == role) for role in _ROLES}
