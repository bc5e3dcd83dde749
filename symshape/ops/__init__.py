"""How each op is handled, one family to a file. Importing a file registers its handlers.

Few functions have handlers in two families. Where one has, the family named later goes first.
"""

from symshape.ops import (  # noqa: F401
    adaptive_pooling,
    attention,
    autograd,
    batch_norm,
    bluestein,
    classification,
    contractions,
    convolution,
    copies,
    counting,
    ctc,
    differences,
    distances,
    division,
    dropout,
    embeddings,
    expanding,
    experts,
    factories,
    fourier,
    gather,
    host,
    indexing,
    joining,
    layer_norm,
    linalg,
    losses,
    masks,
    memory,
    optimizers,
    padding,
    patches,
    pickling,
    pointwise,
    pooling,
    products,
    rearranging,
    rebinding,
    recurrent,
    reductions,
    reshaping,
    resizing,
    sampling,
    scans,
    searching,
    sequences,
    sorting,
    splitting,
    stacks,
    static,
    statistics,
    subscripts,
    transforms,
    triangular,
    views,
    warping,
)
from symshape.ops.integrations import (
    checkpoints,  # noqa: F401
    collectives,  # noqa: F401
    detection,  # noqa: F401
    saving,  # noqa: F401
    xla_functions,  # noqa: F401
)
from symshape.ops.lowerings import (
    activations,  # noqa: F401
    elementary,  # noqa: F401
    factorizations,  # noqa: F401
    special,  # noqa: F401
)
