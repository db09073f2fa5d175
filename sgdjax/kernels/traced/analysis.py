"""Which nodes of an update differ between seeds, and whether a kernel can run those."""

from ..llvm.primitives import DTYPES, ELEMENTWISE, REDUCTIONS
from ..refusal import NoKernel
from . import stand_ins as marks
from .graph import Graph, Node, reached

# Beyond this, compiling would take longer than most studies.
_MOST_OPERATIONS = 2000
_COPIES = ("copy", "stop_gradient", "broadcast_in_dim")
# These keep the order of the entries whenever they keep their number.
_RESHAPES = (*_COPIES, *REDUCTIONS, "reshape", "squeeze", "slice", "split", "concatenate")


class Analysis:
    """`own` nodes differ between seeds, `changing` ones between steps, and x needs the `live`."""

    def __init__(self, graph: Graph):
        nodes, half = graph.nodes, len(graph.results) // 2
        self.nodes, self.x = nodes, nodes[graph.results[0]]
        # For x and each array of the memory, from its node before a step to the one after it.
        self.afters = dict(zip(graph.results[:half], graph.results[half:], strict=True))
        *drawn, self.step = graph.arguments[-4:]
        self.own = self._spread(drawn, self.afters)
        self.changing = self._spread([self.step, *self.afters], {})
        self.live = reached(graph.results[:1], self.sources)
        live = (nodes[place] for place in self.live)
        self.tables = {node.inputs[1] for node in live if node.primitive is marks.EXCHANGED}

    def _spread(self, sources: list[int], afters: dict[int, int]) -> set[int]:
        users: list[list[int]] = [[] for _ in self.nodes]
        for place, node in enumerate(self.nodes):
            for source in (*node.inputs, afters.get(place, place)):
                users[source].append(place)
        return set(reached(sources, users.__getitem__))

    def sources(self, place: int) -> tuple[int, ...]:
        """What a kernel needs for a node. It has the batch and the key anyway."""
        node = self.nodes[place]
        if place in self.afters:
            return (self.afters[place],)
        if node.primitive is marks.COIN:
            return ()
        return node.inputs[:1] if node.primitive is marks.SCORES else node.inputs

    def is_even(self, place: int) -> bool:
        """Are all entries of this array equal, whatever the settings?"""

        def parts(place: int) -> tuple[int, ...]:
            node = self.nodes[place]
            keeps = node.name in ELEMENTWISE or node.name in _COPIES
            return node.inputs if keeps and node.size > 1 else ()

        return all(parts(each) or self.nodes[each].size == 1 for each in reached([place], parts))

    def is_alias(self, node: Node) -> bool:
        """Does it only repeat a number, or give an array's entries another shape?"""
        first = self.nodes[node.inputs[0]]
        if node.name == "transpose":
            moved = [axis for axis in node.option("permutation") if first.shape[axis] > 1]
            return moved == sorted(moved)
        if node.name == "broadcast_in_dim" and first.size == 1:
            return True
        return node.name in _RESHAPES and len(node.inputs) == 1 and first.size == node.size

    def is_dot(self, node: Node) -> bool:
        if node.name != "dot_general" or node.size != 1:
            return False
        left, right = (self.nodes[place] for place in node.inputs)
        (left_axes, right_axes), _ = node.option("dimension_numbers")
        is_alike = left.shape == right.shape and left.dtype == right.dtype == node.dtype
        return is_alike and tuple(left_axes) == tuple(right_axes)

    def _odd_primitive(self, place: int) -> str | None:
        node = self.nodes[place]
        if node.primitive in (None, marks.CARRIED) or self.is_alias(node):
            return None
        first, entry = self.nodes[node.inputs[0]], (ELEMENTWISE | REDUCTIONS).get(node.name)
        if entry is None and not self.is_dot(node):
            return f"the primitive {node.name!r}"
        if first.dtype not in DTYPES or first.dtype.kind not in (entry.kinds if entry else "f"):
            return f"the primitive {node.name!r} on {first.dtype}"
        if node.name not in ELEMENTWISE and (node.size > 1 or first.size not in (1, self.x.size)):
            return f"the primitive {node.name!r} on something other than the whole of x"
        return None

    def _odd_array(self, place: int) -> str | None:
        node = self.nodes[place]
        if node.primitive is None:
            return "the batch's rows or key"
        if self.tables.intersection(node.inputs):
            return "SAGA's table"
        is_stored = place in self.afters and node.size > 1
        fits = node.size in (1, self.x.size) and node.dtype in DTYPES
        if not fits or (is_stored and node.dtype != self.x.dtype):
            return f"an array of {node.dtype} with shape {node.shape}"
        return None

    def require_supported(self) -> None:
        own = [place for place in self.live if place in self.own and place not in self.tables]
        plain = [place for place in own if self.nodes[place].primitive not in marks.MARKS]
        for find in (self._odd_primitive, self._odd_array):
            if found := dict.fromkeys(filter(None, map(find, plain))):
                raise NoKernel(f"the method's update uses {', '.join(found)}")
        if any(self.nodes[place].name == "pure_callback" for place in self.live):
            raise NoKernel("the method's update uses the primitive 'pure_callback'")
        if len(own) > _MOST_OPERATIONS:
            raise NoKernel(f"the method's update has over {_MOST_OPERATIONS:,} operations")
        used = [node.primitive for node in self.nodes]
        if used.count(marks.DRAWN) > 1:
            raise NoKernel("the method changes its batch or its problem")
        is_kept = all(self.afters.get(table) == table for table in self.tables)
        if used.count(marks.EXCHANGED) > 1 or not is_kept:
            raise NoKernel("the method changes SAGA's table")
