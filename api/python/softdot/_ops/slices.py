"""The records of the four steps for lines that are cut into slices. softdot.sharded and
softdot.distributed are what users call."""

from softdot._frameworks.base import Framework
from softdot._ops import softmax
from softdot._ops.logits import Options, line_shape, whole_lines
from softdot._record import Array, Op


def empty_statistic(xp: Framework, x: Array, o: Options) -> Array:
    return xp.empty(x, line_shape(x, o.axis), xp.float64)


STATS = Op(
    "softmax_stats",
    title="sharded.stats",
    inputs=("x", "bias", "mask", "line_scale"),
    outputs=("max", "sum"),
    options=Options,
    results=lambda xp, arrays, o: (
        empty_statistic(xp, arrays[0], o),
        empty_statistic(xp, arrays[0], o),
    ),
    axes=whole_lines,
    mapped=lambda names: ("x",),
)

FINISH = Op(
    "softmax_finish",
    title="sharded.finish",
    inputs=(*softmax.SOFTMAX.inputs, "max", "sum"),
    outputs=softmax.SOFTMAX.outputs,
    options=Options,
    results=softmax.SOFTMAX.results,
    axes=whole_lines,
    mapped=lambda names: ("x", "max", "sum"),
)

BACKWARD_STATS = Op(
    "softmax_backward_stats",
    title="sharded.backward_stats",
    inputs=("y", "dy", "line_scale"),
    outputs=("sum",),
    options=Options,
    results=lambda xp, arrays, o: (empty_statistic(xp, arrays[0], o),),
    axes=whole_lines,
    mapped=lambda names: ("y", "dy"),
)

BACKWARD_FINISH = Op(
    "softmax_backward_finish",
    title="sharded.backward_finish",
    inputs=(*softmax.BACKWARD.inputs, "sum"),
    outputs=softmax.BACKWARD.outputs,
    options=Options,
    results=softmax.BACKWARD.results,
    axes=whole_lines,
    mapped=lambda names: ("y", "dy", "x", "logsumexp", "sum"),
)
