"""The ranker and its layers, as Flax Linen modules with no I/O. Each also works alone, with plain optax."""

from hetero_mmoe.model.attention import LatentAttention, SelfAttention, TargetAttention
from hetero_mmoe.model.embedding import MultiHashEmbed
from hetero_mmoe.model.encoder import JointEncoder
from hetero_mmoe.model.experts import Cin, Dcn, Expert, Mlp, register_expert
from hetero_mmoe.model.mixture import HeteroMMoE
from hetero_mmoe.model.ranker import Output, Ranker

__all__ = [
    "Cin",
    "Dcn",
    "Expert",
    "HeteroMMoE",
    "JointEncoder",
    "LatentAttention",
    "Mlp",
    "MultiHashEmbed",
    "Output",
    "Ranker",
    "SelfAttention",
    "TargetAttention",
    "register_expert",
]
