"""Compute the key under which the code of a trace's compile ranges is indexed."""

from vllm_plugin.compiler.cache import keys
from vllm_plugin.compiler.cache.closures import ClosureFingerprinter
from vllm_plugin.compiler.cache.encoding import SerializationError
from vllm_plugin.compiler.cache.guards import hash_modules
from vllm_plugin.compiler.cache.index import RangeIndex
from vllm_plugin.compiler.session import CompileSession
from vllm_plugin.compiler.trace import Trace
from vllm_plugin.fusion.pass_manager import FusionPassManager
from vllm_plugin.fusion.rewrite import Rule
from vllm_plugin.fusion.rules import RULES
from vllm_plugin.log import logger
from vllm_plugin.ops.moe_layer import describe_moe_layer


def open_range_index(session: CompileSession, trace: Trace) -> RangeIndex:
    """Return the index of the compile ranges that the passes of `session` produce from `trace`.

    If an external rule cannot be fingerprinted, the index starts empty and the report gets the
    reason as a cache miss.
    """
    # A failed self-check may pass on the next start, so code that depends on one is not cached.
    if session.self_check.disabled or trace.directory is None:
        return RangeIndex(session.store, trace, key=None)
    passes = session.passes
    key = session.files.key | _build_fusion_key(passes)
    enabled = (rule for rule in passes.rules if rule.name not in passes.disabled)
    external = [rule for rule in enabled if rule not in RULES]
    key["added rules"] = " ".join(rule.name for rule in external) or "none"  # In execution order.
    key["graph variant"] = trace.variant or "as traced"
    is_reusable = True
    for rule in external:
        try:
            key[f"rule {rule.name}"] = "#" + _hash_rule(rule)
        except Exception as error:  # A cache error must never fail start-up.
            cause = str(error) if isinstance(error, SerializationError) else repr(error)
            reason = f"the rule {rule.name} runs at every start: {cause}"
            logger.info("Fusing the model: %s.", reason)
            session.report.cache.misses.append(reason)
            key[f"rule {rule.name}"], is_reusable = "not comparable", False
    return RangeIndex(session.store, trace, key, is_reusable=is_reusable)


def _hash_rule(rule: Rule) -> str:
    """Return a hash of all the code and state reachable from `rule`, and of their source files."""
    fingerprinter = ClosureFingerprinter()
    fingerprint = fingerprinter(rule)
    return keys.hash_json([fingerprint, hash_modules(fingerprinter.module_names)])


def _build_fusion_key(passes: FusionPassManager) -> keys.Key:
    """Return every input of the rules other than the graph."""
    target, kernels = passes.target, passes.target.kernels
    attention = [*map(target.get_attention, target.layers), *sorted(kernels.attention_impls)]
    key = {
        "disabled_rules": " ".join(sorted(passes.disabled)) or "none",
        "splitting_ops": "#" + keys.hash_json(target.splitting_ops),
        "attention": "#" + keys.hash_data(repr(attention)),
        "MoE layers": "#"
        + keys.hash_data(repr([*map(describe_moe_layer, target.layers.values())])),
    }
    for op, kernel in kernels.kernels.items():
        token_limits = f"above {kernel.min_tokens_exclusive}, ends {list(kernel.range_endpoints)}"
        key[f"kernel {op.name}"] = kernel.disabled_reason or token_limits
    return key
