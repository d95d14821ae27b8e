"""The ranker and its layers, as Flax Linen modules with no I/O. Each also works alone, with plain optax."""

from hetero_mmoe.model.attention import Attention, LatentAttention, SelfAttention, TargetAttention
from hetero_mmoe.model.contract import check_contract
from hetero_mmoe.model.embedding import MultiHashEmbed
from hetero_mmoe.model.encoders import pooling  # noqa: F401  (it registers the baselines)
from hetero_mmoe.model.encoders.base import Encoder
from hetero_mmoe.model.encoders.joint import JointEncoder
from hetero_mmoe.model.experts import Cin, Dcn, Expert, Mlp
from hetero_mmoe.model.mixture import HeteroMMoE
from hetero_mmoe.model.ranker import Output, Ranker
from hetero_mmoe.registry import register_attention, register_encoder, register_expert

__all__ = [
    "Attention",
    "Cin",
    "Dcn",
    "Encoder",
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
    "check_contract",
    "register_attention",
    "register_encoder",
    "register_expert",
]
