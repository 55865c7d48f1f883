"""Corrects a node's list of GPUs: adds those that Ray cannot read, and drops the doubles."""

from collections import defaultdict
from typing import DefaultDict, Dict, List, Optional, Set, Tuple

from raytop.model import FREE, OWNED, RESERVED, Gpu, Node, Usage
from raytop.sources.ray.devices import ACCELERATORS

_MOST_UNREAD_DEVICES = 64
_MOST_GPUS_IN_A_MACHINE = 8  # of most; a multiple of it is a node started with more than it has
_UNREAD = "Ray allocates it but has no readings of it"
_LOST = "Ray allocates it, but the driver no longer lists it"
_AFTER_LOST = "Ray stops reading a node's GPUs at the first one that is lost"
_MISSING = "Ray allocates it, but the driver does not list it: it is lost, or was never there"


class Inventory:
    """Remembers how many GPUs each node has listed."""

    def __init__(self) -> None:
        self._most: Dict[str, int] = {}

    def with_unread_gpus(self, nodes: List[Node]) -> List[Node]:
        """A GPU that is lost ends Ray's loop over the devices, so it and all after it are gone."""
        self._most = {node.id: max(len(node.gpus), self._most.get(node.id, 0)) for node in nodes}
        sizes = {(node.gpus[0].name, len(node.gpus)) for node in nodes if node.gpus}
        result = []
        for node in nodes:
            unread = self._unread(node, sizes)
            result.append(node._replace(gpus=node.gpus + unread) if unread else node)
        return result

    def _unread(self, node: Node, sizes: Set[Tuple[Optional[str], int]]) -> Tuple[Gpu, ...]:
        gpus, most = node.gpus, self._most[node.id]
        count, total = len(gpus), _total(node, "GPU")
        if gpus and count >= max(total, most):
            return ()
        if not gpus and not (most and total and node.fresh):
            return _unread_devices(node)
        if [(gpu.kind, gpu.index) for gpu in gpus] != [("GPU", at) for at in range(count)]:
            return ()
        model = gpus[0].name if gpus else None
        if count < most:
            total, is_lost = most, True
        else:
            # `--num-gpus` may be a multiple of what the machine has, so that workers share them.
            is_lost = (model, total) in sizes or total % count != 0
            if not is_lost and total > _MOST_GPUS_IN_A_MACHINE:
                return ()
        if not is_lost:
            return tuple(Gpu(at, model, note=_MISSING) for at in range(count, total))
        rest = (Gpu(at, model, note=_AFTER_LOST) for at in range(count + 1, total))
        return (Gpu(count, model, lost=True, note=_LOST), *rest)


def _total(node: Node, kind: str) -> int:
    return min(int(node.resources.get(kind, Usage()).total or 0), _MOST_UNREAD_DEVICES)


def _unread_devices(node: Node) -> Tuple[Gpu, ...]:
    """Some machines report no GPUs though Ray allocates them."""
    prefix = "accelerator_type:"
    model = next((name[len(prefix) :] for name in node.resources if name.startswith(prefix)), None)
    return tuple(
        Gpu(index, model, kind=kind, note=_UNREAD)
        for kind in ACCELERATORS
        for index in range(_total(node, kind))
    )


def without_doubles(nodes: List[Node]) -> List[Node]:
    """Each raylet lists every GPU of its machine. A GPU stays with the one that allocates it."""
    machines: DefaultDict[str, List[int]] = defaultdict(list)
    for at, node in enumerate(nodes):
        if node.gpus and node.gpus[0].uuid:
            machines[node.gpus[0].uuid].append(at)
    result = list(nodes)
    for sharing in machines.values():
        if len(sharing) > 1:
            sharing.sort(key=lambda at: -_total(nodes[at], "GPU"))
            for at, gpus in zip(sharing, _shared_out([nodes[at] for at in sharing])):
                result[at] = nodes[at]._replace(gpus=gpus)
    return result


def _shared_out(nodes: List[Node]) -> List[Tuple[Gpu, ...]]:
    copies: DefaultDict[str, Dict[int, Gpu]] = defaultdict(dict)
    for at, node in enumerate(nodes):
        for gpu in node.gpus:
            copies[gpu.uuid or gpu.label][at] = gpu
    shares: List[List[Gpu]] = [[] for _ in nodes]
    # The GPUs that are held go first. The rest fill the nodes up to what each has registered.
    for copy in sorted(copies.values(), key=lambda each: not any(g.owners for g in each.values())):
        holding = [at for at, gpu in copy.items() if gpu.owners]
        with_room = [at for at in copy if len(shares[at]) < _total(nodes[at], "GPU")]
        home = (holding or with_room or list(copy))[0]
        shares[home].append(_merged(copy[home], list(copy.values())))
    return [tuple(sorted(gpus, key=lambda gpu: (gpu.kind, gpu.index))) for gpus in shares]


def _merged(gpu: Gpu, copies: List[Gpu]) -> Gpu:
    """It is free only if no raylet may hold it."""
    allocations = {each.allocation for each in copies}
    owners = tuple(owner for each in copies for owner in each.owners)
    taken = [each for each in (OWNED, RESERVED, None, FREE) if each in allocations]
    return gpu._replace(allocation=taken[0] if taken else gpu.allocation, owners=owners)
