"""A model with its plan, in the form that one worker leaves to the next. This module needs no GPU."""

from dataclasses import dataclass, replace

from onnx import ModelProto

from jsk_dl_perception.engines.cuda.compiler.hardware import Hardware
from jsk_dl_perception.engines.cuda.compiler.lowering import compile_model
from jsk_dl_perception.engines.cuda.compiler.plan import Plan
from jsk_dl_perception.models.model import Model


@dataclass(frozen=True, kw_only=True)
class CompiledModel(Model):
    """A model whose graphs are empty where the plan stands for them, so that it holds the weights only once."""

    plan: Plan
    hardware: Hardware

    @classmethod
    def of(cls, model: Model, precision: str, hardware: Hardware) -> "CompiledModel":
        """Compile a model."""
        plan = compile_model(model, precision, hardware)
        mask_head = model.mask_head
        # After a CPU subgraph, the mask head runs on the CPU too.
        if mask_head and not plan.cpu_subgraph:
            mask_head = replace(mask_head, graph=ModelProto())
        emptied = replace(model, graph=ModelProto(), padded=ModelProto if model.padded else None, mask_head=mask_head)
        return cls(**vars(emptied), plan=plan, hardware=hardware)
