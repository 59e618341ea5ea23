"""What each of vllm-ascend's settings does in this plugin.

A name is an environment variable, or a dotted key of `--additional-config`. A section's entry
covers those of its keys that have no entry of their own. After a change, run
`python -m tests.support.migration_table` to update docs/ascend.md.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

VARIABLE_PREFIX = "VLLM_ASCEND_"
OTHER_VARIABLES = f"{VARIABLE_PREFIX}*"


@dataclass(frozen=True, eq=False)
class Mapped:
    """Boolean settings that have an equivalent. A number is true unless it is 0.

    Attributes:
        names: Alternative names of one setting.
        value: The value that differs from this plugin's default.
        settings: What that value sets in the `splice` section.
    """

    names: tuple[str, ...]
    value: bool
    settings: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Ignored:
    """Settings that affect only speed or memory use. A warning names them, with `reason`."""

    names: tuple[str, ...]
    reason: str


@dataclass(frozen=True, eq=False)
class Rejected:
    """Settings that a deployment relies on. Unless they are off, they stop it with `reason`."""

    names: tuple[str, ...]
    reason: str


Entry = Mapped | Ignored | Rejected


def _map_fusion(key: str, *rule_names: str) -> Mapped:
    return Mapped((f"ascend_compilation_config.{key}",), False, {"disabled_rules": [*rule_names]})


TABLE: list[Entry] = [
    _map_fusion("fuse_norm_quant", "add_rms_norm_quantize", "add_rms_norm_dynamic_quantize"),
    _map_fusion("fuse_qknorm_rope", "qk_norm_rope_kv_write"),
    _map_fusion("fuse_muls_add", "scaled_add", "scaled_add_norm"),
    Mapped(
        ("enable_flashcomm1", "VLLM_ASCEND_ENABLE_FLASHCOMM1", "VLLM_ASCEND_ENABLE_FLASHCOMM"),
        True,
        {"sequence_parallel": True},
    ),
    Mapped(("weight_nz_mode", "VLLM_ASCEND_ENABLE_NZ"), False, {"nz_weights": False}),
    Ignored(
        (
            "ascend_compilation_config",
            "npugraph_ex_config",
            "torchair_graph_config",
            "xlite_graph_config",
            "ascend_warmup_config",
        ),
        "The plugin has one compiler. --compilation-config sets its graph mode and sizes.",
    ),
    Ignored(
        (
            "ascend_scheduler_config",
            "scheduler_config",
            "enable_balance_scheduling",
            "recompute_scheduler_enable",
            "profiling_chunk_config",
            "short_request_first_config",
            "VLLM_ASCEND_BALANCE_SCHEDULING",
        ),
        "Requests are scheduled by vLLM's policy and flags.",
    ),
    Ignored(
        (
            "enable_fused_mc2",
            "enable_prefill_mc2",
            "enable_mc2_hierarchy_comm",
            "mc2_comm_alg",
            "combine_quant_mode",
            "mega_moe_max_tokens",
            "enable_shared_expert_dp",
            "multistream_overlap_shared_expert",
            "eplb_config",
            "VLLM_ASCEND_ENABLE_FUSED_MC2",
        ),
        "MoE layers run on one stream, and exchange tokens by all-gather.",
    ),
    Ignored(
        ("enable_matmul_allreduce", "VLLM_ASCEND_ENABLE_MATMUL_ALLREDUCE"),
        "The rule linear_all_reduce runs wherever the devices support it.",
    ),
    Ignored(
        ("enable_cpu_binding",),
        "The plugin binds no threads. torch_npu's CPU_AFFINITY_CONF does.",
    ),
    Ignored(
        ("rejection_sampler_config", "dynamic_spec_config"),
        "Every draft token is verified, without approximation.",
    ),
    Ignored(
        (
            "enable_mlapo",
            "mlapo_keep_prefill_weights",
            "pa_shape_list",
            "enable_kv_nz",
            "weight_prefetch_config",
            "enable_dsa_cp",
            "multistream_dsv4_dsa_overlap",
            "enable_transpose_kv_cache_by_block",
            "enable_pcp_o_proj_weight_sharding",
            "enable_pcp_embedding_lmhead_weight_sharding",
            "rl_config",
            "refresh",
            OTHER_VARIABLES,
        ),
        "The plugin has no such code path.",
    ),
    Rejected(
        (
            "eplb_config.dynamic_eplb",
            "eplb_config.expert_map_path",
            "eplb_config.expert_map_record_path",
            "dynamic_eplb",
            "expert_map_path",
            "enable_force_eplb",
        ),
        "Each rank keeps one contiguous range of the experts.",
    ),
    Rejected(
        (
            "finegrained_tp_config",
            "lmhead_tensor_parallel_size",
            "oproj_tensor_parallel_size",
            "layer_sharding",
        ),
        "--tensor-parallel-size shards all layers alike.",
    ),
    Rejected(("rl_config.enabled",), "Sleep mode and batch invariance are not supported."),
    Rejected(
        (
            "dump_config",
            "dump_config_path",
            "runtime_config",
            "runtime_config_path",
            "runtime_config_hot_reload",
            "runtime_report_dir",
            "runtime_dump_dir",
            "msmonitor_use_daemon",
            "kv_pool_range_debug",
        ),
        "The plugin writes no such dumps or reports. vllm-splice doctor --full checks the device.",
    ),
]
