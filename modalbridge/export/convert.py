"""Conversion of a `FlatModule` to a serialized ONNX model."""

import json
import logging
import warnings
from typing import Any

import torch
from onnxscript import ir, optimizer
from onnxscript import opset20 as op
from torch.fx import config as fx_config

from ..utils.errors import InputError, PluginError
from .flat_module import FlatModule

# Protobuf cannot serialize 2 GiB. The remainder is for the graph.
MAX_WEIGHT_BYTES = 2 * 10**9
# onnxruntime lacks Where and Equal kernels for some of these observation and mask dtypes.
_NARROW_DTYPES = {ir.DataType.BOOL, ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT16}


def to_onnx(module: FlatModule) -> bytes:
    """Trace `module` with a dynamic batch axis and return the serialized ONNX model."""
    inputs = module.create_initial_inputs(batch_size=2)  # Tracing specializes a size of 1.
    batch = torch.export.Dim("batch")
    shapes = ({name: {0: batch} for name in inputs},)
    translations: Any = {
        torch.ops.aten.where.self: _translate_where,
        torch.ops.aten.eq.Tensor: _translate_equal,
    }
    # The exporter warns about its own deprecations and about missing optional packages.
    exporter_logger = logging.getLogger("torch.onnx")
    previous_level = exporter_logger.level
    exporter_logger.setLevel(logging.ERROR)
    # Each node's stack trace would take a tenth of the time, only to be removed below.
    omitted_traces, fx_config.do_not_emit_stack_traces = fx_config.do_not_emit_stack_traces, True
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            # If torch.onnx.export did the tracing, it would fall back to a fixed batch size.
            program = torch.onnx.export(
                torch.export.export(module, (inputs,), dynamic_shapes=shapes),
                input_names=list(inputs),
                output_names=list(module(inputs)),
                dynamic_shapes=shapes,
                opset_version=op.version,
                custom_translation_table=translations,
                # The optimizer rewrites x + 1e-8 to x, which removes the epsilon in a logarithm.
                optimize=False,
                verbose=False,
            )
    except RuntimeError as error:
        raise PluginError(
            f"Cannot export the {module.kind} to ONNX. A plugin's forward pass must use only "
            "operations that ONNX supports, no data-dependent control flow, and x.shape[0] "
            f"instead of len(x). Error from torch:\n{error}"
        ) from error
    finally:
        exporter_logger.setLevel(previous_level)
        fx_config.do_not_emit_stack_traces = omitted_traces
    assert program is not None
    model = program.model
    optimizer.fold_constants(model)
    optimizer.remove_unused_nodes(model)
    _check_weight_size(model, module.kind)
    model.graph.metadata_props.clear()
    for node in model.graph.all_nodes():
        node.metadata_props.clear()  # Source locations that the exporter recorded.
    model.doc_string = module.docstring
    model.metadata_props["modalbridge"] = json.dumps(module.build_metadata())
    return bytes(program.model_proto.SerializeToString())


def _check_weight_size(model: ir.Model, kind: str) -> None:
    weights = model.graph.initializers.items()
    sizes = {name: x.const_value.nbytes for name, x in weights if x.const_value is not None}
    if (total := sum(sizes.values())) > MAX_WEIGHT_BYTES:
        raise InputError(
            f"Cannot export the {kind} to ONNX: its weights take {total:,} bytes, and a protobuf "
            f"file holds 2 GB. The largest is {max(sizes, key=sizes.__getitem__)}. Train smaller "
            "networks, or deploy it from Python."
        )


def _widen_dtype(value: Any) -> Any:
    return op.Cast(value, to=ir.DataType.INT32) if value.dtype in _NARROW_DTYPES else value


def _translate_where(condition: Any, if_true: Any, if_false: Any) -> Any:
    result = op.Where(condition, _widen_dtype(if_true), _widen_dtype(if_false))
    return op.Cast(result, to=if_true.dtype) if if_true.dtype in _NARROW_DTYPES else result


def _translate_equal(left: Any, right: Any) -> Any:
    return op.Equal(_widen_dtype(left), _widen_dtype(right))
