"""On a GPU, XLA deletes a cast from float64 to float32 and back. So does this."""

from contextlib import contextmanager
from unittest.mock import patch

import jax
from jax._src import compiler
from jax._src.interpreters.partial_eval import custom_staging_rules
from jax._src.lib.mlir import ir
from jax._src.pjit import jit_p


@contextmanager
def folding_casts():
    compile_module, stage = compiler.compile_or_get_cached, custom_staging_rules[jit_p]

    def folded_first(backend, module, *arguments, **options):
        with module.context:
            module.operation.walk(_fold)
        return compile_module(backend, module, *arguments, **options)

    # XLA also sees through the calls of one jitted function by another.
    def inlined(*arguments, **parameters):
        return stage(*arguments, **parameters | {"inline": True})

    jax.clear_caches()
    with (
        patch.object(compiler, "compile_or_get_cached", folded_first),
        patch.dict(custom_staging_rules, {jit_p: inlined}),
    ):
        yield
    jax.clear_caches()


def _fold(operation):
    if _is_cast(operation) and _is_cast(earlier := operation.operands[0].owner):
        original, result = earlier.operands[0], operation.results[0]
        if original.type == result.type and str(result.type.element_type) == "f64":
            result.replace_all_uses_with(original)
    return ir.WalkResult.ADVANCE


def _is_cast(owner):
    operation = getattr(owner, "operation", None)
    return (
        operation is not None
        and operation.name == "stablehlo.convert"
        and (str(operation.results[0].type.element_type).startswith("f"))
    )
